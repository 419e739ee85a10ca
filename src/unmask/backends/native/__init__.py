"""The CPU backend: NumPy around the C++ core."""
