"""Rewrites a JSON schema into the keywords that llguidance enforces, allowing nothing that the original forbids."""

from unmask.constraints.schemas.narrowing import enforceable

__all__ = ["enforceable"]
