"""Speculative decoding, which users know as `verified`: drafters propose a tree, and one pass checks it."""
