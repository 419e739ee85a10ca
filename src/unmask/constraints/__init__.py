"""Turns what a request demands of its answer into a Guide: grammars, tool calls, reasoning budgets, penalties."""
