"""What `run` and `chat` share: where an answer comes from, and how it is shown."""
