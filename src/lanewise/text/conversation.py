"""From a conversation to the text of a prompt, in which only control tokens that are meant as such are unquoted."""

from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from datetime import datetime
from typing import Any

from lanewise.files.errors import ModelFileError
from lanewise.text.chat import ChatTemplate
from lanewise.text.fitting import CALL, RESULT, SYSTEM, USER, Fitter, completed_tool
from lanewise.text.harmony import with_channels_apart
from lanewise.text.messages import REASONING_FIELDS, Message, as_text, standardise
from lanewise.text.quoting import CUT, Quoter
from lanewise.text.replies.style import find_style
from lanewise.text.replies.syntaxes import CHANNEL, GEMMA, GEMMA_TURN_END, PHI
from lanewise.text.replies.writing import describe_tools
from lanewise.text.reshaping import calls_as_text, reasoning_as_text, with_instruction
from lanewise.text.sandbox import sharing_time


class UnknownOptionError(TypeError, ValueError):
    """It is a wrong keyword in a call, and a wrong value on a command line or in a file."""


class Prompter:
    """One template with one vocabulary. `ends` are the spellings of the tokens that end a reply."""

    def __init__(self, source: str, named_tokens: Mapping[str, str], quoter: Quoter, ends: Set[str]) -> None:
        self._template, self._quoter, self._ends = ChatTemplate(source), quoter, ends
        self.variables = self._template.variables
        self._constants = {"tools": None, "documents": None, "add_generation_prompt": False, **named_tokens}
        self._has_channels = any(CHANNEL in string for string in self._template.strings)
        with sharing_time():
            self._fitter = Fitter(self._template, self._constants)
            self.style = find_style(source, self._sample)
            # A reply may have control tokens of its own, but none with which it could speak for someone else.
            framing = self._controls_in([SYSTEM, USER])
            framing |= self._controls_in([USER, CALL, RESULT]) - self._controls_in([USER, CALL])
        self._reply_quoter = Quoter(framing | ends | {named_tokens.get("bos_token", "")})

    def prompt(
        self,
        given: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        opens_reply: bool,
        continued: str | None,
        clock: Callable[[], datetime],
    ) -> str:
        """`continued` is the field of the last message that the model is to go on with."""
        variables = self._quoter.quote_all(self._checked(variables)) | {"add_generation_prompt": opens_reply}
        messages = standardise(given, self._template.strings)
        if self._has_channels:
            messages = standardise([*map(with_channels_apart, messages)], self._template.strings)
        messages = [*map(self._quoted, messages)]
        if "tools" in variables and "tools" not in self.variables:
            messages = self._with_tools(messages, variables.pop("tools"))
        if continued:
            messages[-1] = _with_cut(messages[-1], continued)
        elif self.style.lacks_reasoning and self.style.thinking:
            messages = [*reasoning_as_text(messages, self.style.thinking)]
        if self.style.lacks_calls:
            messages = [*calls_as_text(messages, self.style.syntax)]
        text = self._template.render(self._fitter.fit(messages, variables), clock)
        if continued:
            return _up_to_cut(text, continued)
        if opens_reply and self.style.syntax is GEMMA and text.endswith(GEMMA_TURN_END):
            # After results, it counts on the turn being open, but closes it if there was text beside the calls.
            return text.removesuffix(GEMMA_TURN_END) + self.style.header
        always_opens = "add_generation_prompt" not in self.variables
        return self._without_opening(text) if always_opens and not opens_reply else text

    def _checked(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        checked = dict(variables)
        for name in "tools", "documents":
            if (listed := checked.pop(name, None)) is None:
                continue
            if not isinstance(listed, list | tuple) or not all(isinstance(each, Mapping) for each in listed):
                raise TypeError(f"{name} must be a list of dicts")
            if listed:
                checked[name] = listed
        if unread := [name for name in checked if name not in self.variables | {"tools"}]:
            known = self.variables - {"messages", "add_generation_prompt", "bos_token", "eos_token"}
            raise UnknownOptionError(
                f"unknown option {unread[0]!r}: this model's chat template never reads it. "
                f"Its variables are: {', '.join(sorted(known)) or 'none':.300}"
            )
        return checked

    def _with_tools(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        """For a template that never reads `tools`."""
        functions = [completed_tool(tool)["function"] for tool in tools]
        if self.style.syntax is not PHI:
            return with_instruction(messages, describe_tools(self.style.syntax, functions))
        first, *rest = with_instruction(messages, "")
        return [first | {"tools": as_text(functions)}, *rest]  # where Phi-4-mini's looks for them

    def _sample(self, messages: list[Message], opens_reply: bool) -> str:
        """Some templates take no conversation without tools."""
        for tools in None, [completed_tool({"name": "find"})]:
            try:
                variables = {"tools": tools, "add_generation_prompt": opens_reply}
                return self._template.render(self._fitter.fit(messages, variables))
            except ModelFileError:
                raise
            except ValueError:
                continue
        return ""

    def _quoted(self, message: Message) -> Message:
        own = ("content", *REASONING_FIELDS) if message["role"] == "assistant" else ()
        return {
            self._quoter.quote_all(key): (self._reply_quoter if key in own else self._quoter).quote_all(value)
            for key, value in message.items()
        }

    def _controls_in(self, messages: list[Message]) -> set[str]:
        """If the template takes no such conversation, there is no telling which it would use."""
        try:
            return self._quoter.spelt_in(self._template.render(self._fitter.fit(messages, {})))
        except ModelFileError:
            raise
        except ValueError:
            return set(self._quoter.controls)

    def _without_opening(self, text: str) -> str:
        """For a template that always ends by opening a reply: that is what it puts after the end of a last turn."""
        with suppress(ValueError):
            sample = self._template.render(self._fitter.fit([USER], {}))
            after = sample.rpartition(USER["content"])[2]
            opening = max((after.partition(end)[2] for end in self._ends), key=len)
            return text.removesuffix(opening.lstrip())
        return text


def _with_cut(message: Message, field: str) -> Message:
    if not isinstance(message.get(field), str):
        raise ValueError(f"continue_final_message needs text as the last message's {field!r}")
    fields = message.keys() & (REASONING_FIELDS if field in REASONING_FIELDS else {field})
    return message | dict.fromkeys(fields, f"{message[field]}{CUT} ")  # the space shows whether the template trims


def _up_to_cut(text: str, field: str) -> str:
    before, found, after = text.partition(CUT)
    if not found:
        raise ValueError(f"continue_final_message: the chat template leaves out the last message's {field!r}")
    return before if after.startswith(" ") else before.rstrip()
