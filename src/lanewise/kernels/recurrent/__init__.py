"""The kernels of the layers whose state has one size however long the text is. Each takes a table of `Span`s."""
