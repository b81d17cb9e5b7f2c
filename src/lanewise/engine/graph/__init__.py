"""A traced forward pass: its nodes, their recording as one plan, and the running of that on a batch."""
