"""The objective of `unmask train`: a small denoiser learns to draft what the model would write."""
