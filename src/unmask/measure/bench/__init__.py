"""`unmask bench`: speed by answer length and load."""
