"""Any model as a GGUF file is to have it."""
