"""Turns what a request demands of its answer into a Constraint: grammars, tool calls, reasoning budgets, penalties."""
