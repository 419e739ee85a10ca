"""Rewrites a JSON schema into the keywords that llguidance enforces, allowing nothing that the original forbids."""

from unmask.steering.schemas.narrowing import enforceable

__all__ = ["enforceable"]
