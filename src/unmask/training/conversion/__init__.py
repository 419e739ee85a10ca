"""The objective of `unmask convert`: the model itself learns to denoise blocks and whole texts."""
