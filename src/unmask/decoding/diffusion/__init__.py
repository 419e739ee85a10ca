"""The decoder of models that denoise by themselves, and its parts."""
