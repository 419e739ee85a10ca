"""A pass as a few fixed graphs over fixed buffers. The eager `TorchBackend` is its plain twin."""
