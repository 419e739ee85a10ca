"""One file for each dialect. A protocol only translates."""
