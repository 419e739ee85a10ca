"""Measures the figures in docs/performance.md. `python -m benchmarks list` names the benchmarks."""
