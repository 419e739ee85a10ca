"""The PyTorch backend, for GPUs. Its layer functions also serve training."""
