"""`ReplyForm`: what one reply may hold, and how its model writes that."""

from dataclasses import dataclass

from lanewise.text.replies.constraining import ReplyGrammar
from lanewise.text.replies.lark import Alphabet
from lanewise.text.replies.offer import Offer
from lanewise.text.replies.parser import ReplyParser
from lanewise.text.replies.style import Stage, Style


@dataclass(frozen=True)
class ReplyForm:
    """Made by `Tokenizer.reply_form`."""

    style: Style
    stage: Stage
    offer: Offer
    alphabet: Alphabet

    def parser(self) -> ReplyParser:
        return ReplyParser(self.style, self.stage, self.offer)

    def grammar(self, has_answer: bool) -> str | None:
        """In llguidance's Lark; None if nothing needs constraining. With `has_answer`, the content is `@answer`."""
        if not (has_answer or self.offer.is_required or self.offer.is_strict):
            return None
        return ReplyGrammar(self.style, self.offer, self.alphabet).write(self.stage, has_answer)
