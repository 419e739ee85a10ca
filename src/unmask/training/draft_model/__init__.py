"""Tuning a small model to draft for a large one."""
