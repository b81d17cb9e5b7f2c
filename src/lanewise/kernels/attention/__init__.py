"""Attention: the cache's layout, rotary positions, storing keys and values, and reading them back."""
