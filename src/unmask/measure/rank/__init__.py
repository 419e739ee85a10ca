"""`unmask rank`: ranks what is comparable, and says why the rest is not."""
