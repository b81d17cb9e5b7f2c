"""Finds how a template's model writes its replies, and how far a prompt has taken one."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

from lanewise.text.messages import REASONING_FIELDS, Message
from lanewise.text.replies import syntaxes
from lanewise.text.replies.syntaxes import Syntax, Thinking
from lanewise.text.replies.writing import write_calls

_ASKED, _THOUGHT, _SAID, _KEY, _ID = "ProbeAsked", "ProbeThought", "ProbeSaid", "probe_key", "123456789"
_FUNCTION = {"name": "probe", "arguments": {_KEY: 1}}
_QUESTION = {"role": "user", "content": _ASKED}
_ANSWER = {"role": "assistant", "content": _SAID, "reasoning_content": _THOUGHT, "thinking": _THOUGHT}
_CALL = {"role": "assistant", "content": "", "tool_calls": [{"id": _ID, "type": "function", "function": _FUNCTION}]}
_RESULT = {"role": "tool", "content": "A result", "tool_call_id": _ID, "name": "probe"}
_REASONING_FIELD = re.compile(rf"""[.'"]({"|".join(REASONING_FIELDS)})\b""")
_INCIDENTAL = re.compile(r"""[\s"']""")


class Stage(Enum):
    START = auto()
    REASONING = auto()
    CONTENT = auto()


@dataclass(frozen=True)
class Style:
    syntax: Syntax
    thinking: Thinking | None
    header: str  # all from the end of a user's words to the start of the reply
    lacks_calls: bool = False  # the model has a syntax of its own, which its template does not write
    lacks_reasoning: bool = False  # the template has no field for it or for calls, so a reply goes back whole

    def is_within_reply(self, control: str) -> bool:
        """Whether that control token marks reasoning, and so not the start of a turn."""
        return self.thinking is not None and control in self.thinking.opening + self.thinking.closing

    def stage(self, turn: str) -> Stage:
        """`turn` is as much of the reply as is in the prompt."""
        if self.thinking and turn.rfind(self.thinking.opening) > turn.rfind(self.thinking.closing):
            return Stage.REASONING
        return Stage.CONTENT if turn.strip() else Stage.START


PLAIN_STYLE = Style(syntaxes.GENERIC, None, "")  # of a model with no template


def find_style(source: str, render: Callable[[list[Message], bool], str]) -> Style:
    """`render` takes messages and whether to open a reply, and gives no text if the template refuses them."""

    def after_question(*messages: Message) -> str:
        return render([_QUESTION, *messages], not messages).rpartition(_ASKED)[2]

    header = after_question()
    if syntaxes.CHANNEL in source and syntaxes.MESSAGE in source:
        return Style(syntaxes.HARMONY, syntaxes.CHANNELS, header)

    thinking = next((each for each in syntaxes.THINKING if each.closing in source or each.opening in source), None)
    if thinking:
        header = header.partition(thinking.opening)[0].partition(thinking.closing)[0]
        thinking = _spaced_as_in(after_question(_ANSWER), thinking)

    if "tool_calls" in source:
        called = after_question(_CALL, _RESULT)
        shown = (each for each in syntaxes.RENDERED if _shows(called, each))
        return Style(next(shown, syntaxes.GENERIC), thinking, header)

    spoken_of = (each for words, each in syntaxes.SPOKEN_OF.items() if all(word in source for word in words))
    syntax = next(spoken_of, None)
    lacks_reasoning = not _REASONING_FIELD.search(source)
    return Style(syntax or syntaxes.GENERIC, thinking, header, syntax is not None, lacks_reasoning)


def _shows(text: str, syntax: Syntax) -> bool:
    """Whether the text has the probe's call in that syntax, as far as its first key."""
    if syntax.before_id:
        syntax = replace(syntax, after_name=syntax.before_id + _ID + syntax.after_name)
    start = write_calls(syntax, [_FUNCTION]).partition(_KEY)[0] + _KEY
    return _INCIDENTAL.sub("", start) in _INCIDENTAL.sub("", text)


def _spaced_as_in(text: str, thinking: Thinking) -> Thinking:
    opening, closing = re.escape(thinking.opening), re.escape(thinking.closing)
    found = re.search(rf"{opening}(\s{{,4}}){_THOUGHT}(\s{{,4}}){closing}(\s{{,4}}){_SAID}", text)
    return Thinking(thinking.opening, thinking.closing, *found.groups()) if found else thinking
