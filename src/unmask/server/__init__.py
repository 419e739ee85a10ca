"""OpenAI's HTTP API over a Runtime."""
