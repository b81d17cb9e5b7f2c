"""Builds of ggml, from llama.cpp or ik_llama.cpp, to compare with."""
