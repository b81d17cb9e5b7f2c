"""llama.cpp's tokenizer cases. It is a part of llama_cpp.py."""

from collections.abc import Iterator
from pathlib import Path

import lanewise as lw
from lanewise.text import tokenizer_from_gguf

# Every vocabulary with cases that lanewise supports. They are named so that one that it comes to refuse is a failure.
VOCABULARIES = (
    "bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "mpt",
    "phi-3", "qwen2", "qwen35", "refact", "starcoder",
)  # fmt: skip
SEPARATOR = "\n__ggml_vocab_test__\n"


def check_tokenizers(folder: Path) -> Iterator[tuple[bool, str]]:
    for name in VOCABULARIES:
        path = folder / f"ggml-vocab-{name}.gguf"
        try:
            with lw.open_gguf(path) as file:
                tokenizer = tokenizer_from_gguf(file.metadata)
        except lw.ModelFileError as error:
            yield False, f"{name}: {error}"
            continue
        texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
        expected = [[*map(int, line.split())] for line in Path(f"{path}.out").read_bytes().splitlines()]
        found = [tokenizer.encode(text, bos=False, eos=False) for text in texts]
        wrong = [text for text, ours, theirs in zip(texts, found, expected, strict=True) if ours != theirs]
        line = f"{name}: {len(texts) - len(wrong)} of {len(texts)} tokenizer cases"
        yield not wrong, f"{line}, but not {wrong[0]!a:.80}" if wrong else line
