"""A reply's reasoning, content and tool calls: one table of syntaxes gives their parser and their grammar."""

from lanewise.text.replies.form import ReplyForm
from lanewise.text.replies.parser import ReplyParser
from lanewise.text.replies.parts import Call, Content, Part, Reasoning

__all__ = ["Call", "Content", "Part", "Reasoning", "ReplyForm", "ReplyParser"]
