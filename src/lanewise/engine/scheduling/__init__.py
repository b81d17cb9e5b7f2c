"""Requests, and the one scheduler that puts them all into shared passes."""
