"""The parts of `python -m benchmarks`: unmask against llama.cpp, against the hardware and against itself."""
