"""Kernels that turn float32 activations into what each precision multiplies by: records, laid out [blocks, tokens]."""
