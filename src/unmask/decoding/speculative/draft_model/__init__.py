"""A small autoregressive model drafts for a large one. Their tokenizers may differ: text is all that they share."""
