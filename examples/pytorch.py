"""Generates text with transformers, from a GGUF file whose weights stay packed.

python examples/pytorch.py MODEL.gguf "Once upon a time"
"""

import sys
from pathlib import Path

from transformers import AutoTokenizer, GenerationConfig, pipeline

from lanewise.torch import from_gguf

path, prompt = Path(sys.argv[1]), sys.argv[2]
tokenizer = AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
generate = pipeline("text-generation", model=from_gguf(path), tokenizer=tokenizer, device="cpu")
print(generate(prompt, generation_config=GenerationConfig(max_new_tokens=32, do_sample=False))[0]["generated_text"])
