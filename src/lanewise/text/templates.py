"""Which of a model's chat templates to use. A file, or a caller, may give only a name."""

from collections.abc import Mapping

from lanewise.files.errors import ModelFileError


def _turns(system: str | None, user: str, assistant: str, before: str = "{{ bos_token }}", after: str = "") -> str:
    """A template that puts each message's text in place of the `@` for its role."""
    frames = {"system": system, "user": user, "assistant": assistant}
    branches = [
        f"{{% if message.role == '{role}' %}}{frame.replace('@', '{{ message.content }}')}{{% endif %}}"
        for role, frame in frames.items()
        if frame
    ]
    return f"{before}{{% for message in messages %}}{''.join(branches)}{{% endfor %}}{after}"


# The names that llama.cpp's converter writes in place of a template, and the one that its users write.
_KNOWN = {
    "mistral-v1": _turns(None, " [INST] @ [/INST]", " @</s>"),
    "mistral-v3": _turns(None, "[INST] @[/INST]", " @</s>"),
    "mistral-v3-tekken": _turns(None, "[INST]@[/INST]", "@</s>"),
    "mistral-v7": _turns("[SYSTEM_PROMPT] @[/SYSTEM_PROMPT]", "[INST] @[/INST]", " @</s>"),
    "mistral-v7-tekken": _turns("[SYSTEM_PROMPT]@[/SYSTEM_PROMPT]", "[INST]@[/INST]", "@</s>"),
    "chatml": _turns(
        system="<|im_start|>system\n@<|im_end|>\n",
        user="<|im_start|>user\n@<|im_end|>\n",
        assistant="<|im_start|>assistant\n@<|im_end|>\n",
        before="",
        after="{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    ),
}


class Templates:
    """`named` are those of the model's files, such as "default" and "tool_use". `chosen` overrides them."""

    def __init__(self, named: Mapping[str, str], chosen: str | None) -> None:
        self._named = named
        self._chosen = None if chosen is None else self._given(chosen)

    def __bool__(self) -> bool:
        return bool(self._named or self._chosen)

    def source(self, chosen: str | None, has_tools: bool) -> str:
        if source := self._chosen if chosen is None else self._given(chosen):
            return source
        if not self._named:
            raise ValueError(
                "this model has no chat template: give it a plain prompt, use an instruct model, or pass chat_template"
            )
        preferred = ("tool_use", "default") if has_tools else ("default", "tool_use")
        if (name := next(filter(self._named.__contains__, preferred), None)) is None:
            raise ValueError(f"this model has no default chat template: {self._advice()}")
        if not _is_jinja(source := self._resolved(name)):
            raise ModelFileError(f"this model's chat template is only the name {source!r:.40}: {self._advice()}")
        return source

    def _given(self, chosen: str) -> str:
        if not isinstance(chosen, str):
            raise TypeError(f"chat_template must be a template's text or name, not {type(chosen).__name__}")
        if not _is_jinja(source := self._resolved(chosen)):
            raise ValueError(f"there is no chat template named {source!r:.40}: {self._advice()}")
        return source

    def _resolved(self, name: str) -> str:
        source = self._named.get(name, name)
        return _KNOWN.get(source.strip(), source)

    def _advice(self) -> str:
        names = [name for name in (*self._named, *_KNOWN) if _is_jinja(self._resolved(name))]
        return f"as chat_template, pass the text of a Jinja template, or one of {', '.join(names):.300}"


def _is_jinja(source: str) -> bool:
    return "{{" in source or "{%" in source
