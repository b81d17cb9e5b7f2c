"""What the tiny models have in common: a vocabulary, and their settings."""

import tokenizers

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Each word is merged from the left. "Ġ" is a space, "Ċ" a newline and "Ã©" the two bytes of "é".
WORDS = "Ġthe Ġand Ġof Ġto Ġis Ġworld Hello user assistant system ing ĠĠ ĊĊ Ã© 12"
MERGES = list(dict.fromkeys((word[:i], word[i]) for word in WORDS.split() for i in range(1, len(word))))
TOKENS = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES), *CONTROLS]
BOS, EOS = TOKENS.index("<|endoftext|>"), TOKENS.index("<|im_end|>")


def rope(kind="default", base=5000.0, **settings):
    return {"rope_type": kind, "rope_theta": base, **settings}


COMMON = {
    "vocab_size": len(TOKENS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 0.02,  # a realistic one could be ignored unnoticed
    "rope_parameters": rope(),
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}


def recipe(model_type, **settings):
    return {"model_type": model_type, **COMMON, **settings}
