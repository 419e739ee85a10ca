"""From a hub name or a folder to tensors and a tokenizer."""
