"""What a command makes of a prompt: the user's turn in a chat, or else text to continue."""

from lanewise.text.tokenizer import Tokenizer


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def check_framing(system: str | None, raw: bool) -> None:
    if raw and system is not None:
        raise ValueError("--system needs the chat template, which --raw leaves out")


def frame(prompt: str, tokenizer: Tokenizer, system: str | None, raw: bool) -> str | list[dict[str, str]]:
    is_chat = system is not None or (tokenizer.has_chat_template and not raw)
    return [*opening(system), {"role": "user", "content": prompt}] if is_chat else prompt
