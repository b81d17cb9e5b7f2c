"""The kernels, one to a file. `panels/` is how they all find a matrix's weights."""
