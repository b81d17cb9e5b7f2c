"""lanewise inside other tools: PyTorch, C and C++ engines, and Ray."""
