"""Takes calls round through each family's real chat template, from among those that llama.cpp ships.

    python checks/tool_calls.py PATH/TO/llama.cpp

The template writes a reply with calls, and their results. That reply must parse to exactly those calls, so that it
would be written in the same way again, and the grammar must take it.
"""

import json
import sys
from pathlib import Path

from lanewise import open_gguf
from lanewise.text import tokenizer_from_gguf
from lanewise.text.replies import Call, Content, Reasoning, syntaxes

FAMILIES = {
    "HERMES": ["Qwen-Qwen2.5", "Qwen-Qwen3", "Qwen-QwQ", "ibm-granite-granite-4"],
    "QWEN_XML": ["Qwen3-Coder", "Qwen3.5", "NVIDIA-Nemotron-3"],
    "GLM": ["GLM-4.7"],
    "GEMMA": ["google-gemma-4"],
    "MISTRAL": ["mistralai-Ministral", "unsloth-mistral-Devstral"],
    "MISTRAL_IDS": ["Mistral-Small-3.2"],
    "MISTRAL_LIST": ["mistralai-Mistral-Nemo"],
    "NEMOTRON": ["NVIDIA-Nemotron-Nano"],
    "LFM": ["LFM2"],
    "GRANITE": ["ibm-granite-granite-3.3"],
    "DEEPSEEK": ["deepseek-ai-DeepSeek-R1", "llama-cpp-deepseek-r1"],
    "DEEPSEEK_3_1": ["deepseek-ai-DeepSeek-V3.1"],
    "LLAMA": ["meta-llama"],
    "HARMONY": ["openai-gpt-oss"],
    "GENERIC": ["google-gemma-2", "microsoft-Phi-3.5", "HuggingFaceTB-SmolLM3"],
}
# These templates write a past call otherwise than the model is to write a new one.
UNLIKE_THE_GRAMMAR = {
    "openai-gpt-oss-120b": "the recipient comes before the channel",
    "mistralai-Mistral-Nemo-Instruct-2407": "each call has an id",
    "LFM2.5-8B-A1B": "strings have single quotes",
    "LFM2.5-VL": "strings in a list have single quotes",
}

TEXT = {"type": "string", "description": "Some text"}
PROPERTIES = {
    "days": {"type": "integer", "description": "How many"},
    "exact": {"type": "boolean", "description": "Whether to round"},
    "tags": {"type": "array", "items": TEXT, "description": "Some words"},
    "town": TEXT,
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["town"]}
TOOLS = [{"type": "function", "function": {"name": "sky", "description": "The weather", "parameters": PARAMETERS}}]
ARGUMENTS = [{"days": 3, "exact": True, "tags": ["a, b", "1"], "town": "Tromsø <N>"}, {"town": "12"}]
ASK = {"role": "user", "content": "Will it rain?"}
RAIN = "Zzrain"


def round_of(calls, content=None):
    ids = [f"call0000{number}" for number in range(len(calls))]
    listed = [{"id": each, "type": "function", "function": vars(call)} for each, call in zip(ids, calls, strict=True)]
    results = [{"role": "tool", "content": RAIN, "tool_call_id": each} for each in ids]
    return [ASK, {"role": "assistant", "content": content, "tool_calls": listed}, *results]


def parse(form, text):
    parser = form.parser()
    return [part for character in text for part in parser.push(character)] + parser.finish()


def is_in_grammar(tokenizer, form, text):
    constraint = tokenizer.constraint([{"lark_grammar": form.grammar(False)}])
    try:
        for token in tokenizer.encode(text):
            constraint.consume(token)
    except ValueError:
        return False
    return constraint.allowed(tokenizer.size)[tokenizer.eos]


def written_calls(text, syntax):
    """The part of a rendered conversation that a model would have written as its calls."""
    text = text.rpartition(ASK["content"])[2].partition(RAIN)[0]
    if syntax is syntaxes.HARMONY:
        return text[text.index(" to=") : text.index("<|call|>")]
    ending = syntax.closing or ("]" if syntax.group is syntaxes.Group.LIST else "}")
    closer = "}" + ending if ending == "]" else ending
    return text[text.index(syntax.trigger) : text.rindex(closer) + len(closer)]


def fault(tokenizer, file, family):
    source = file.read_text(encoding="utf-8")

    def encode(messages):
        return tokenizer.encode_chat(messages, tools=TOOLS, chat_template=source)

    form = tokenizer.reply_form(encode([ASK]), TOOLS, "required", chat_template=source)
    syntax, thinking = form.style.syntax, form.style.thinking
    if syntax is not getattr(syntaxes, family):
        return f"is not taken for {family}"

    calls = [Call("sky", json.dumps(each, ensure_ascii=False)) for each in ARGUMENTS[: 1 if syntax.is_single else 2]]
    rendered = tokenizer.decode(encode(round_of(calls)), special=True)
    text = written_calls(rendered, syntax)
    is_thinking = form.stage.name == "REASONING"
    reply = f"Hm{thinking.closing}{thinking.after_closing}{text}" if is_thinking else text
    parts = parse(form, reply)
    thought = "".join(part.text for part in parts if isinstance(part, Reasoning))
    found = [part for part in parts if isinstance(part, Call | Content)]
    if found != calls or thought != "Hm" * is_thinking:
        return f"{reply!r} parses as {parts}"
    if rendered.count(RAIN) != len(calls):
        return "loses a result"
    if syntax is syntaxes.GEMMA and not tokenizer.decode(encode(round_of(calls, "Wait"))).endswith("<|turn>model\n"):
        return "opens no reply after text, a call and its result"
    if file.stem not in UNLIKE_THE_GRAMMAR and not is_in_grammar(tokenizer, form, reply):
        return f"the grammar refuses {reply!r}"
    return None


def main(root):
    tokenizer = tokenizer_from_gguf(open_gguf(root / "models/ggml-vocab-gpt-2.gguf").metadata)
    faults = {}
    for family, starts in FAMILIES.items():
        for start in starts:
            files = sorted(root.glob(f"models/templates/{start}*.jinja"))
            faults |= {file.stem: fault(tokenizer, file, family) for file in files} or {start: "has no template"}
    failed = {name: found for name, found in faults.items() if found}
    for name, found in failed.items():
        print(f"{name}: {found}")
    print(f"{len(faults) - len(failed)} of {len(faults)} templates pass, in {len(FAMILIES)} syntaxes")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
