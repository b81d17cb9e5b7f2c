"""Whole models: from files to a network of recorded kernels, and from that to text."""
