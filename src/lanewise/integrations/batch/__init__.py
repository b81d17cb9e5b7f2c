"""Many prompts from a JSONL file, answered in order, in this process or on Ray Data."""
