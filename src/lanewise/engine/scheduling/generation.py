"""`Generation`: a request to continue a prompt."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from math import inf
from typing import TYPE_CHECKING, Literal, NamedTuple

from lanewise.engine.graph.batch import draw
from lanewise.engine.graph.network import Network
from lanewise.engine.graph.rows import Rows
from lanewise.engine.sampling import Sampler
from lanewise.engine.sampling.logprobs import top_logprobs
from lanewise.engine.sampling.options import Options
from lanewise.engine.scheduling.masks import Masks
from lanewise.engine.scheduling.request import Request
from lanewise.runtime import address
from lanewise.text import TextStream, Tokenizer
from lanewise.text.failures import SchemaError

if TYPE_CHECKING:
    from lanewise.text.grammar import Constraint
    from lanewise.text.replies import ReplyForm

FinishReason = Literal["stop", "length", "cancelled"]


class ContextError(ValueError):
    """A prompt, or a prompt and its reply, is longer than the model's context.

    From `generate_many`, `texts` has every reply, each as far as it went.
    """

    texts: Sequence[str] = ()


def with_texts(error: Exception, texts: Sequence[str]) -> Exception:
    error.texts = texts  # type: ignore[attr-defined]
    return error


class Generated(NamedTuple):
    text: str  # that is now safe to show
    token: int
    log_probability: float
    top: Mapping[int, float]  # the likeliest tokens' log probabilities, if they are wanted


class Ending(NamedTuple):
    text: str  # that was held back
    reason: FinishReason | None  # a failure has none
    error: Exception | None = None
    stop: str | int | None = None  # which of the options' it met


class Drawing(Request):
    """A request whose tokens a sampler extends."""

    def __init__(self, prompt: list[int], logits: Rows, sampler: Sampler) -> None:
        super().__init__(list(prompt), len(prompt) - 1, logits)
        self.sampler, self.prompt_length = sampler, len(prompt)
        self._history, self._copied = array("q"), 0  # the tokens and guesses, for the penalties

    def draws(self, start: int, stop: int) -> list[bytes]:
        self._history[self._copied :] = array("q", [*self.tokens[self._copied :], *self.guesses])
        self._copied = len(self.tokens)
        history, sampler = self._history.buffer_info()[0], self.sampler
        rows = zip(range(start + 1, stop + 1), self._mask_addresses(), strict=False)
        return [draw(sampler.settings, history, length, sampler.random_bits(length), mask) for length, mask in rows]

    def _mask_addresses(self) -> Iterable[int]:
        return repeat(0)


class Generation(Drawing):
    """Its `events` only ever grow, and are the whole truth: all else follows from them. The first `Ending` counts."""

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        tokenizer: Tokenizer,
        logits: Rows,
        context: int,
        constrain: Callable[[], Constraint] | None = None,
        top_count: int = 0,
    ) -> None:
        super().__init__(prompt, logits, Sampler(options, logits.size, len(prompt)))
        self.options, self._tokenizer, self._context = options, tokenizer, context
        self._constrain, self._top_count = constrain, top_count
        self._ends = frozenset() if options.ignore_eos else tokenizer.stops
        self._most = inf if options.max_tokens is None else len(prompt) + options.max_tokens
        self.events: list[Generated | Ending] = [Ending("", "length")] if options.max_tokens == 0 else []
        self.form: ReplyForm | None = None  # of a chat's reasoning and calls. Without one, all its text is content
        self.pause_at = inf  # a count of events
        self.first_turn_end = next((at for at, token in enumerate(prompt, 1) if at > 1 and token in tokenizer.stops), 0)
        self.recover()

    @property
    def ending(self) -> Ending:
        """Once it is done."""
        return next(event for event in self.events if isinstance(event, Ending))

    @property
    def text(self) -> str:
        """Likewise."""
        return "".join(map(self.piece, range(self.events.index(self.ending) + 1)))

    def piece(self, index: int) -> str:
        """An event's text. The thread that cancels cannot touch the stream, so what that held back is found anew."""
        event = self.events[index]
        if not (isinstance(event, Ending) and event.reason == "cancelled"):
            return event.text
        stream = self._new_stream()
        for earlier in self.events[:index]:
            if isinstance(earlier, Generated):
                stream.push(earlier.token)
        return stream.finish()

    def _new_stream(self) -> TextStream:
        return TextStream(self._tokenizer, stop=self.options.stop, after=self.tokens[: self.prompt_length])

    @property
    def is_paused(self) -> bool:
        return len(self.events) >= self.pause_at

    @property
    def guesses_ahead(self) -> bool:
        return bool(self.draft or self._masks)

    @property
    def room_for_guesses(self) -> int:
        return int(min(self._most - 1, self._context) - len(self.tokens))

    def forced_tokens(self) -> Sequence[int]:
        return self._masks.constraint.forced() if self._masks else ()

    def before_drawing(self) -> None:
        if self._masks and not self.is_done:
            try:
                self.guesses = self._masks.prepare(lambda: self.tokens[self.prompt_length :], self.guesses)
            except SchemaError as error:
                self.fail(error)

    def _mask_addresses(self) -> Iterable[int]:
        """One that has just ended may have none, and is still in the pass."""
        return map(address, self._masks.rows) if self._masks and not self.is_done else repeat(0)

    def accept(self, network: Network, row: int, drawn: Sequence[tuple[int, float]]) -> int:
        right = 0
        for token, log_probability in drawn:
            top: Mapping[int, float] = {}
            if self._top_count and token >= 0:
                top = top_logprobs(
                    network.rows(self.result, row + right, 1)[0], self._top_count, token, log_probability
                )
            try:
                self._extend(token, log_probability, top)
            except SchemaError as error:
                self.fail(error)
            if self.is_done or right == len(self.guesses) or token != self.guesses[right]:
                break
            right += 1
        if self.draft:
            self.draft.after_pass(network, row + right)
        return right

    def _extend(self, token: int, log_probability: float, top: Mapping[int, float]) -> None:
        if token < 0:
            cause = "are not finite: the model is damaged or overflows, or logit_bias bans every token"
            self.fail(ValueError(f"the logits after {len(self.tokens)} tokens {cause}"))
            return
        event = Generated(self._follow(token), token, log_probability, top)
        if token in self._ends or self._stream.stopped or (self._masks and self._masks.constraint.is_complete):
            self._end(event, Ending(self._stream.finish(), "stop", stop=self._stream.stop))
        elif len(self.tokens) >= self._most:
            self._end(event, Ending(self._stream.finish(), "length"))
        elif len(self.tokens) > self._context:
            full = ContextError(f"the reply has filled the context of {self._context:,} tokens, and is not finished")
            self._end(event, Ending(self._stream.finish(), "length", full))
        else:
            self.events.append(event)

    def _follow(self, token: int) -> str:
        self.first_output = len(self.tokens)
        self.tokens.append(token)
        if token in self._ends:
            return ""
        if self._masks:
            self._masks.constraint.consume(token)
        return self._stream.push(token)

    def _end(self, *events: Generated | Ending) -> None:
        self.events += events
        self.is_done = True

    def fail(self, error: Exception) -> None:
        self._end(Ending(self._stream.finish(), None, error))

    def cancel(self) -> None:
        if not self.is_done:
            self._end(Ending("", "cancelled"))

    def recover(self) -> None:
        del self.tokens[self.prompt_length :]
        self.first_output, self._copied = self.prompt_length - 1, 0
        self._stream = self._new_stream()
        self._masks = Masks(self._constrain, self.result.size, self._ends) if self._constrain else None
        for event in self.events:
            if isinstance(event, Ending):
                self.is_done = True
                return
            self._follow(event.token)
