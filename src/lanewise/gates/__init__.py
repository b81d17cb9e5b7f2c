"""What proves the kernels: checks of their results, and timings beside the peers'."""
