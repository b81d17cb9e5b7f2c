"""What a model remembers of its sequences: the paged KV cache, recurrent state, and the prefix cache."""
