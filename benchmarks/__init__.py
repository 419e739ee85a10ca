"""Measures the figures in docs/performance.md. Run it with `make bench`, on a machine that is otherwise idle."""
