"""Guesses at the next tokens. The model checks several in one pass, and keeps a guess only if it draws that token."""
