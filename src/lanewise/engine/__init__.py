"""Whole models: from files to a network of recorded kernels, and from requests to replies."""

NUMERICS = 3  # raised whenever any bit of a logit, a log probability or a draw changes
