"""Makes quantised GGUF files."""
