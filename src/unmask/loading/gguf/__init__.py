"""GGUF files, each read as the checkpoint that llama.cpp's converter made it from."""
