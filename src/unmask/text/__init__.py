"""Between text and tokens: chat templates, incremental detokenising and stop strings."""
