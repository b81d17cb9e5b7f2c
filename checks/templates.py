"""Puts conversations, as OpenAI's clients send them, through every chat template that llama.cpp ships.

    python checks/templates.py PATH/TO/llama.cpp

Every text must reach the prompt, with no Python repr and no JSON that is encoded twice. Where transformers manages that
too, with the arguments of calls parsed for it, the two prompts must be the same.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from lanewise import open_gguf
from lanewise.text import tokenizer_from_gguf

TOWN = {"type": "object", "properties": {"town": {"type": "string", "description": "Its name"}}, "required": ["town"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Gives the weather", "parameters": TOWN}}]
BARE_TOOLS = [{"type": "function", "function": {"name": "weather"}}]
WORD = re.compile(r"Zz[a-z]+|90210")  # each must come out; reasoning is the template's to keep or to drop
GARBLED = re.compile(r"""'(town|sky|text)': ['\d]|\\"town\\"|\bNone\b""")


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(*towns, content=None):
    functions = {town: {"name": "weather", "arguments": json.dumps({"town": town})} for town in towns}
    calls = [{"id": f"call_{len(town)}", "type": "function", "function": each} for town, each in functions.items()]
    return say("assistant", content, tool_calls=calls)


def result(town, content):
    return say("tool", content, tool_call_id=f"call_{len(town)}")


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


SYSTEM, ASK, REPLY, AGAIN = (
    say("system", "Zzrule"),
    say("user", "Zzask"),
    say("assistant", "Zzreply"),
    say("user", "Zzagain"),
)
ROUND = [ASK, call("Zzoslo"), result("Zzoslo", "Zzrain")]
PLAIN = {
    "one turn": [ASK],
    "three turns": [SYSTEM, ASK, REPLY, AGAIN],
    "ends with a reply": [SYSTEM, ASK, REPLY],
    "parts": [say("system", parts("Zzrule")), say("user", parts("Zza", "Zzb")), say("assistant", parts("Zzc")), AGAIN],
    "developer": [say("developer", "Zzrule"), ASK],
    "system and developer": [SYSTEM, say("developer", "Zzmore"), ASK],
    "two systems": [SYSTEM, say("system", "Zzmore"), ASK],
    "late system": [SYSTEM, ASK, REPLY, say("system", "Zzmore"), AGAIN],
    "only a system": [SYSTEM],
    "repeated roles": [ASK, say("user", "Zzmore"), REPLY, say("assistant", "Zzyet"), AGAIN],
    "greeting": [SYSTEM, REPLY, ASK],
    "empty reply": [ASK, say("assistant", None), AGAIN],
    "null fields": [ASK, REPLY | {"tool_calls": None, "refusal": None, "function_call": None, "audio": None}, AGAIN],
    "reasoning": [ASK, REPLY | {"reasoning_content": "hmm"}, AGAIN],
    "names": [ASK | {"name": "ann"}, REPLY | {"name": "bot"}, AGAIN],
}
CALLING = {
    "call": [SYSTEM, *ROUND],
    "call and reply": [*ROUND, REPLY, AGAIN],
    "call and user": [*ROUND, AGAIN],
    "two rounds": [*ROUND, call("Zzbergen"), result("Zzbergen", "Zzsun")],
    "parallel": [ASK, call("Zzoslo", "Zzbergen"), result("Zzoslo", "Zzrain"), result("Zzbergen", "Zzsun")],
    "text and call": [ASK, call("Zzoslo", content="Zzwait"), result("Zzoslo", "Zzrain"), REPLY, AGAIN],
    **{
        f"{type(content).__name__} result {number}": [*ROUND[:2], result("Zzoslo", content)]
        for number, content in enumerate([90210, {"sky": "Zzrain"}, [{"sky": "Zzrain"}], parts("Zzrain"), None, False])
    },
}
CASES = [(name, messages, None) for name, messages in (PLAIN | CALLING).items()]
CASES += [(f"{name}, with tools", messages, TOOLS) for name, messages, _ in CASES]
CASES += [("bare tools", ROUND, BARE_TOOLS)]


def faults(text, messages, tools, source):
    words = WORD.findall(json.dumps(messages)) + [tool["function"]["name"] for tool in tools or ()]
    lost = [f"loses {word}" for word in words if word not in text]
    return lost + [f"has {found[0]}" for found in GARBLED.finditer(text) if found[0] not in source]


def from_transformers(source, messages, tools, opens_reply, blank=None):
    """`blank` is the content of a message that has only calls."""

    def prepared(fields):
        if fields.get("tool_calls") and not fields["content"]:
            return fields | {"content": blank}
        return fields | {"arguments": json.loads(fields["arguments"])} if "arguments" in fields else fields

    messages = json.loads(json.dumps(messages), object_hook=prepared)
    ends = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"}
    try:
        (text,), _ = render_jinja_template([messages], tools, None, source, add_generation_prompt=opens_reply, **ends)
    except Exception:  # a template can fail in any way
        return ""
    return text


def has_reference(message):
    """Otherwise transformers passes on what a template has no rule for, or leaves out what it has one for."""
    is_plain = isinstance(message["content"], str | dict) or bool(message.get("tool_calls"))
    return is_plain and message["role"] != "developer" and not message.keys() & {"refusal", "reasoning_content"}


def outcome(tokenizer, source, messages, tools):
    opens_reply = messages[-1]["role"] != "assistant"
    try:
        tokens = tokenizer.encode_chat(messages, chat_template=source, tools=tools, add_generation_prompt=opens_reply)
    except ValueError as error:
        return f"FAILS: {error}"
    text = tokenizer.decode(tokens, special=True)
    if found := faults(text, messages, tools, source):
        return f"FAILS: {found[0]}"
    theirs = [from_transformers(source, messages, tools, opens_reply, blank) for blank in (None, "")]
    if text in theirs:
        return "as in transformers"
    is_described = tools and "You can call these tools" in text  # transformers leaves them out
    is_comparable = (
        not is_described and all(map(has_reference, messages)) and not faults(theirs[1], messages, tools, source)
    )
    return "FAILS: differs from transformers" if is_comparable else "whole"


def main(root):
    tokenizer = tokenizer_from_gguf(open_gguf(root / "models/ggml-vocab-gpt-2.gguf").metadata)
    totals = Counter()
    for file in sorted(root.glob("models/templates/*.jinja")):
        source = file.read_text(encoding="utf-8")
        if not any(from_transformers(source, [ASK], tools, True) for tools in (None, TOOLS)):
            print(f"{file.stem}: skipped, since it needs inputs of its own, and takes no plain question")
            continue
        for name, messages, tools in CASES:
            found = outcome(tokenizer, source, messages, tools)
            totals[found.partition(":")[0]] += 1
            if found.startswith("FAILS"):
                print(f"{file.stem}, {name}: {found}")
    print(dict(totals))
    return int("FAILS" in totals or not totals)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
