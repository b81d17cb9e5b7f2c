"""The table of how each family writes its calls and its reasoning.

Whitespace in a marker is what the family's template writes. The grammar asks for it, and the parser takes any.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto


class Arguments(Enum):
    WITH_NAME = auto()  # {"name": "f", "arguments": {"a": 1}}
    JSON = auto()  # {"a": 1}
    PYTHON = auto()  # (a=1)
    GEMMA = auto()  # {a:1}, with GEMMA_QUOTE round a string


@dataclass(frozen=True)
class Tags:
    """Arguments as XML-like parameters. A string is written bare, so only the schema tells "1" from 1."""

    before_key: str
    after_key: str
    after_value: str
    padding: str = ""  # on each side of a value


class Group(Enum):
    """What stands between a syntax's opening and its closing."""

    ONE = auto()
    LIST = auto()  # [call, call]
    RUN = auto()  # calls that each have markers of their own


@dataclass(frozen=True)
class Syntax:
    opening: str = ""
    closing: str = ""
    group: Group = Group.ONE
    before_name: str = ""
    before_id: str = ""  # Mistral Small 3.2 may give a call an id, after its name
    after_name: str = ""
    arguments: Arguments | Tags = Arguments.WITH_NAME
    arguments_key: str = "arguments"
    after_arguments: str = ""
    between: str = ""  # two calls, unless they are in a list
    margin: str = ""  # between content and a call
    is_alone: bool = False  # it has no marker, so it counts only at the start of the content
    is_single: bool = False  # the reply ends with its first call
    ends_reasoning: bool = False  # the model may go straight from its reasoning to a call
    variants: tuple[Syntax, ...] = ()  # what the family's models also write; only the parser knows these

    @property
    def trigger(self) -> str:
        """The text that shows that a call may be starting."""
        if words := (self.opening or self.before_name).split():
            return words[0]
        if self.group is Group.LIST:
            return "["
        return "{" if self.is_alone else '{"name"'


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str
    after_opening: str = ""
    before_closing: str = ""
    after_closing: str = ""


GEMMA_QUOTE = '<|"|>'
GEMMA_TURN_END = "<turn|>\n"
START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>assistant", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
FINAL = f"{CHANNEL}final{MESSAGE}"


def _deepseek(words: str) -> str:
    return f"<\uff5c{words.replace(' ', '▁')}\uff5c>"


HERMES = Syntax("<tool_call>\n", "\n</tool_call>", between="\n", margin="\n")
_FUNCTION = Syntax(
    closing="\n</tool_call>",
    before_name="<function=",
    after_name=">\n",
    arguments=Tags("<parameter=", ">", "</parameter>\n", padding="\n"),
    after_arguments="</function>",
    between="\n",
    margin="\n\n",
)
QWEN_XML = replace(_FUNCTION, opening="<tool_call>\n", ends_reasoning=True, variants=(_FUNCTION,))
GLM = Syntax("<tool_call>", "</tool_call>", arguments=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"))
GEMMA = Syntax("<|tool_call>", "<tool_call|>", before_name="call:", arguments=Arguments.GEMMA)
MISTRAL = Syntax("[TOOL_CALLS]", after_name="[ARGS]", arguments=Arguments.JSON)
MISTRAL_IDS = replace(MISTRAL, before_id="[CALL_ID]")
MISTRAL_LIST = Syntax("[TOOL_CALLS]", group=Group.LIST)
NEMOTRON = Syntax("<TOOLCALL>", "</TOOLCALL>", Group.LIST, margin="\n")
PHI = Syntax("<|tool_call|>", "<|/tool_call|>", Group.LIST)
LFM = Syntax("<|tool_call_start|>", "<|tool_call_end|>", Group.LIST, arguments=Arguments.PYTHON)

_GRANITE_TOKEN, _GRANITE_TEXT = Syntax("<|tool_call|>", group=Group.LIST), Syntax("<tool_call>", group=Group.LIST)
GRANITE = replace(_GRANITE_TOKEN, variants=(_GRANITE_TEXT,))
GRANITE_3_1 = replace(_GRANITE_TEXT, variants=(_GRANITE_TOKEN,))

DEEPSEEK_3_1 = Syntax(
    opening=_deepseek("tool calls begin"),
    closing=_deepseek("tool calls end"),
    group=Group.RUN,
    before_name=_deepseek("tool call begin"),
    after_name=_deepseek("tool sep"),
    arguments=Arguments.JSON,
    after_arguments=_deepseek("tool call end"),
)
DEEPSEEK = replace(
    DEEPSEEK_3_1,
    before_name=f"{_deepseek('tool call begin')}function{_deepseek('tool sep')}",
    after_name="\n```json\n",
    after_arguments=f"\n```{_deepseek('tool call end')}",
    between="\n",
)
LLAMA = Syntax(
    arguments_key="parameters",
    is_alone=True,
    is_single=True,
    variants=(Syntax("<|python_tag|>"), Syntax(group=Group.LIST, arguments=Arguments.PYTHON, is_alone=True)),
)
HARMONY = Syntax(
    before_name=f"{CHANNEL}commentary to=functions.",
    after_name=f" {CONSTRAIN}json{MESSAGE}",
    arguments=Arguments.JSON,
    is_single=True,
)
# For a model that has been taught no syntax. Such models fall back on those that they have seen most.
GENERIC = Syntax(
    between="\n",
    margin="\n",
    variants=(Syntax(is_alone=True), HERMES, Syntax("```json\n", "\n```", margin="\n\n")),
)

# Those that a template may be seen to write. One comes before any whose text is a part of its own.
RENDERED = (
    HERMES,
    QWEN_XML,
    GLM,
    GEMMA,
    MISTRAL,
    MISTRAL_IDS,
    MISTRAL_LIST,
    NEMOTRON,
    LFM,
    DEEPSEEK_3_1,
    DEEPSEEK,
    LLAMA,
)

PHI_TOOLS = "<|/tool|>"
# For a template that writes no calls: the first whose words it has.
SPOKEN_OF = {
    ("<|tool_call|>", "thinking"): GRANITE,
    ("<|tool_call|>",): GRANITE_3_1,
    (PHI_TOOLS,): PHI,
    ("List of tools: ",): LFM,
    ("<tool_call>",): HERMES,
}

CHANNELS = Thinking(f"{CHANNEL}analysis{MESSAGE}", END, after_closing=START)
# The whitespace is for a template that does not show its own.
THINKING = (
    Thinking("<think>", "</think>", "\n", "\n", "\n\n"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>", "\n", "\n"),
)
