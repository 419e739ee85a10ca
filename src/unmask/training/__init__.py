"""`unmask train`: a model writes answers, and a denoiser learns to draft them."""
