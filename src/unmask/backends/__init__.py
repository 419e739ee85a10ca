"""Two executors of one Architecture: the native core, and PyTorch. `interface` is what they share."""
