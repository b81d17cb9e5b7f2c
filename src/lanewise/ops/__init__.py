"""The public operations: they check arguments, pick kernels and hand them to the runtime."""
