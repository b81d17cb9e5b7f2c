"""Timing: our routes beside the peers', and beside the machine's limits."""
