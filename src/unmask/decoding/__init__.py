"""Decoders: what rows a request puts into each pass, and what it makes of the output."""
