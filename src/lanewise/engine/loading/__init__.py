"""From files to a model: checkpoints, their settings and weights, and the memory that holds them."""
