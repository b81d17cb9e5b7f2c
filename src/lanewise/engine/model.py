"""`Model`: what `load` returns."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from math import prod
from numbers import Integral
from types import MappingProxyType
from typing import Any, Literal, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lanewise.compiler.targets import choose_target
from lanewise.engine.checkpoint import Checkpoint
from lanewise.engine.contents import Contents, restore
from lanewise.engine.generation.batching import Outcome, Runner, in_order, run_replies, text_of
from lanewise.engine.generation.drafts import Draft, DraftModel, Lookup
from lanewise.engine.generation.options import GREEDY, NAMES, check_number, split_options
from lanewise.engine.generation.reply import ContextError, Reply
from lanewise.engine.generation.sampling import Sampler
from lanewise.engine.network import Feed, History, Network
from lanewise.engine.rounding import rounding_to_nearest
from lanewise.engine.settings import Settings
from lanewise.engine.softmax import log_probabilities
from lanewise.engine.storage import Storage
from lanewise.engine.weights import Held, Weights
from lanewise.files.errors import ModelFileError
from lanewise.runtime import as_array, thread_count
from lanewise.text import Tokenizer
from lanewise.text.messages import check_conversation, ends_with_reply

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | NDArray[np.integer] | Messages
_COUNTED_PAST_CONTEXT = 4096  # tokens; an error says how long a prompt is, unless finding out would be slow
_USUAL_CONTEXT = 4096  # to leave room for, unless a context is asked for
_PROBE = "def f(x):\n    return 'Größe: 1234' # 你好"  # two vocabularies that agree on this are taken to be the same


class Model:
    """A language model. Several Python threads may use one at once."""

    @rounding_to_nearest()
    def __init__(
        self,
        source: str,
        checkpoint: Checkpoint,
        storage: Storage,
        context: int | None,
        threads: int | None,
        chat_template: str | None = None,
        pretokenizer: str | None = None,
    ) -> None:
        self._text_choices = choices = {"chat_template": chat_template, "pretokenizer": pretokenizer}
        if not checkpoint.tokenizer and (given := [name for name, value in choices.items() if value is not None]):
            raise ValueError(f"{source} has no tokenizer, so it has no use for {given[0]}")
        architecture, is_gguf = checkpoint.architecture, checkpoint.is_gguf
        settings, weights = Settings(checkpoint.settings), Weights(checkpoint.tensors, storage)
        try:
            builder = architecture(settings, weights, is_gguf)
            layers, longest = builder.layers(), builder.longest_context
            weights.refuse_unused()
            self._tokenizer = checkpoint.tokenizer(**choices) if checkpoint.tokenizer else None
        except ModelFileError as error:
            raise ModelFileError(f"cannot run {source}: {error}") from None
        if context is not None and context > longest:
            raise ValueError(f"context is {context:,}, and {source} was made for at most {longest:,} tokens")
        self.source, self.architecture, self.context = source, architecture.name, int(context or longest)
        self.layout = storage.fill(spare=builder.cache_size(context or min(longest, _USUAL_CONTEXT)))
        self._network = network = Network(layers, storage.target, storage.threads)
        self.nbytes, self.vocabulary = storage.nbytes, network.vocabulary
        self.threads, self.target, self._asked_threads = network.threads, network.target.name, threads
        self._contents = Contents(architecture.name, checkpoint.settings, is_gguf, checkpoint.text_files, weights.held)
        self._spare = deque[History](maxlen=1)  # the last reply's, whose start the next prompt often shares

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the whole model, so it needs none of the files."""
        chosen = {"source": self.source, "context": self.context, "threads": self._asked_threads}
        return self._contents.save() | chosen | self._text_choices

    def __setstate__(self, saved: dict[str, Any]) -> None:
        checkpoint, storage = restore(saved), Storage(choose_target(), thread_count(saved["threads"]), None)
        choices = saved.get("chat_template"), saved.get("pretokenizer")
        Model.__init__(self, saved["source"], checkpoint, storage, saved["context"], saved["threads"], *choices)

    def __repr__(self) -> str:
        weights = f"{_formats(self._contents.tensors.values())}, {self.nbytes / 1e6:,.0f} MB"
        return f"<Model {self.source!r}: {self.architecture}, {weights}, {self.layout}, {self.target}>"

    @property
    def defaults(self) -> Mapping[str, Any]:
        """What this model's files ask for as temperature, top_k, top_p, min_p and repetition_penalty."""
        return MappingProxyType(GREEDY | (self._tokenizer.sampling if self._tokenizer else {}))

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError(f"{self.source} has no tokenizer, so it can only score token ids")
        return self._tokenizer

    def tokenize(
        self, text: str, *, bos: bool | None = None, eos: bool | None = None, special: bool = False
    ) -> list[int]:
        """With the BOS and EOS that the model wants. The spelling of a control token stays text, unless `special`."""
        return self.tokenizer.encode(text, bos=bos, eos=eos, special=special)

    def tokenize_chat(self, messages: Messages, **variables: Any) -> list[int]:
        """A conversation through the chat template, which also gets `variables`, such as `tools`."""
        return self.tokenizer.encode_chat(messages, **variables)

    def prompt_tokens(
        self, prompt: Prompt, *, finished: bool = False, special: bool = False, **variables: Any
    ) -> list[int]:
        """Any prompt's tokens. One that does not fit raises `ContextError`, without all of it being tokenised.

        One that is `finished` is to be scored, so it does not open a reply.
        """
        most, tokens = self.context + _COUNTED_PAST_CONTEXT, prompt
        if _is_chat(prompt):
            if special:
                raise ValueError("special is for a text: in messages, the chat template supplies the control tokens")
            closed: dict[str, Any] = {"add_generation_prompt": False} if finished else {}
            tokens = self.tokenizer.encode_chat(prompt, most=most, **closed, **variables)
        elif variables:
            raise TypeError(
                f"unknown option {next(iter(variables))!r}: the options are {', '.join(NAMES)} and special. "
                "A chat template's variables, such as tools, go with messages"
            )
        elif isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt, eos=None if finished else False, special=special, most=most)
        if len(ids := self._check_ids(tokens)) > self.context:
            count = f"{most:,} or more" if len(ids) == most else f"{len(ids):,}"
            raise ContextError(f"{count} tokens do not fit in the context of {self.context:,}")
        return ids

    def detokenize(self, tokens: ArrayLike, *, special: bool = False) -> str:
        """Control tokens are left out, unless `special`."""
        return self.tokenizer.decode(self._check_ids(tokens), special=special)

    def logits(self, tokens: Prompt) -> NDArray[np.float32]:
        """`[len(tokens), vocabulary]`: row i is for the token that follows token i."""
        return self._each_position(tokens, self.vocabulary, None)

    def hidden_states(self, tokens: Prompt, layer: int = -1) -> NDArray[np.float32]:
        """`[len(tokens), size]`, numbered as in transformers: 0 is the embeddings, and the last is after the norm."""
        blocks = len(self._network.layers.blocks)
        check_number("layer", layer, Integral, -blocks - 1, blocks)
        return self._each_position(tokens, self._network.size, int(layer) % (blocks + 1))

    @rounding_to_nearest()
    def log_probabilities(self, tokens: Prompt, first: int = 1) -> NDArray[np.float32]:
        """The natural logarithm of the probability of each of `tokens[first:]`, given those before it."""
        first = check_number("first", first, Integral, 1)
        ids, network, parts = self.prompt_tokens(tokens, finished=True), self._network, [np.empty(0, np.float32)]
        for start, feed in self._feeds(ids[:-1] if first < len(ids) else [], first - 1):
            stop = start + len(feed.tokens) + 1
            wanted = ids[stop - feed.outputs : stop]
            parts.append(log_probabilities(network.target, network.forward([feed]), wanted, network.threads))
        return np.concatenate(parts)

    def generate(
        self, prompt: Prompt, *, draft: Model | Literal["lookup"] | None = None, **options: Any
    ) -> Iterator[str]:
        """Continues a text or some tokens, giving the new text piece by piece.

        Args:
            prompt: text, token ids, or messages as for `chat`.
            draft: where guesses at the next tokens come from: "lookup" for the text so far, or a smaller model with
                the same vocabulary. It changes the speed, and never the text.
            options: max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, seed, stop and schema. With
                `special=True`, the control tokens that a text spells are read as such.
        """
        return text_of(self._runner(1, draft)([self._reply(prompt, options)]))

    def chat(self, messages: Messages, **options: Any) -> Iterator[str]:
        """`generate`, for the next turn after messages such as `{"role": "user", "content": "Hello"}`.

        It also takes tools, documents, chat_template, continue_final_message and the template's own variables.
        """
        check_conversation(messages)
        return self.generate(messages, **options)

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        batch: int = 16,
        draft: Model | Literal["lookup"] | None = None,
        **options: Any,
    ) -> list[str]:
        """Each prompt's text, just as `generate` gives it, with up to `batch` of them in each pass."""
        if isinstance(prompts, str):
            raise TypeError("prompts must be a list of prompts, not one str")
        (checked, reading), requests = split_options(options), []
        for index, prompt in enumerate(prompts):
            try:
                requests.append((self._prompt(prompt, reading), vars(checked)))
            except (TypeError, ValueError) as error:
                raise type(error)(f"prompt {index}: {error}") from None
        outcomes = list(self.generate_each(requests, batch=batch, draft=draft))
        for index, (_, failure) in enumerate(outcomes):
            if failure:
                failure = type(failure)(f"prompt {index}: {failure}")
                failure.texts = [outcome.text for outcome in outcomes]  # type: ignore[union-attr]
                raise failure
        return [outcome.text for outcome in outcomes]

    def generate_each(
        self,
        requests: Iterable[tuple[Prompt, Mapping[str, Any]]],
        *,
        batch: int = 16,
        draft: Model | Literal["lookup"] | None = None,
    ) -> Iterator[Outcome]:
        """`generate_many` as a stream, where each prompt has its own options, and one that fails spoils no other.

        It reads the requests as it needs them, and gives their outcomes in order.
        """
        check_number("batch", batch, Integral, 1)
        return in_order(requests, self._reply, self._runner(batch, draft))

    def _check_ids(self, tokens: Any) -> list[int]:
        ids = as_array(tokens)
        if ids.size and ids.dtype.kind not in "iu":
            raise TypeError(f"tokens must be integers, not {ids.dtype if ids.ndim else type(tokens).__name__}")
        if ids.ndim != 1:
            raise ValueError(f"tokens must be one list of integers, not of shape {ids.shape}")
        ids = ids.copy()  # which no other thread can change once it is checked
        if (outside := ids[(ids < 0) | (ids >= self.vocabulary)]).size:
            raise ValueError(f"token {outside[0]} is outside the vocabulary of {self.vocabulary:,}")
        return list(ids.tolist())

    def _feeds(self, ids: list[int], first_output: int) -> Iterator[tuple[int, Feed]]:
        """A new sequence, a pass at a time, each with its position."""
        history, batch = self._network.new_history(), self._network.batch
        history.reserve(len(ids))
        for start in range(0, len(ids), batch):
            piece = ids[start : start + batch]
            yield start, Feed(history, piece, min(max(start + len(piece) - first_output, 0), len(piece)))

    @rounding_to_nearest()
    def _each_position(self, prompt: Prompt, size: int, depth: int | None) -> NDArray[np.float32]:
        awaits_reply = _is_chat(prompt) and not ends_with_reply(prompt)
        ids = self.prompt_tokens(prompt, finished=not awaits_reply)
        out = np.empty((len(ids), size), np.float32)
        for start, feed in self._feeds(ids, 0):
            self._network.forward([feed], depth, out[start:])
        return out

    def _prompt(self, prompt: Prompt, reading: Mapping[str, Any]) -> list[int]:
        if not (ids := self.prompt_tokens(prompt, finished=False, **reading)):
            raise ValueError("the prompt is empty, and the model needs a token to start from")
        return ids

    def _reply(self, prompt: Prompt, given: Mapping[str, Any]) -> Reply:
        options, reading = split_options(given)
        options = options.with_defaults(self.defaults)
        self._check_ids([stop for stop in options.stop if isinstance(stop, int)])
        sampler = Sampler(options, self._network.target)
        return Reply(self._prompt(prompt, reading), options, sampler, self.tokenizer, self.context)

    def _runner(self, batch: int, draft: object) -> Runner:
        if isinstance(draft, Model):
            if draft.tokenize(_PROBE, bos=False, eos=False) != self.tokenize(_PROBE, bos=False, eos=False):
                raise ValueError(f"the draft model {draft.source} does not have the vocabulary of {self.source}")
        elif draft not in (None, "lookup"):
            raise ValueError(f"draft must be 'lookup', a loaded model or None, not {draft!r}")
        return partial(run_replies, self._network, batch, partial(self._started, draft))

    @contextmanager
    def _started(self, source: object, reply: Reply) -> Iterator[None]:
        with ExitStack() as leases:
            history = leases.enter_context(self._history())
            draft: Draft | None = Lookup() if source == "lookup" else None
            if isinstance(source, Model):
                draft = DraftModel(
                    source._network, leases.enter_context(source._history()), source.context, reply.sampler
                )
            reply.start(history, draft, self.vocabulary)
            try:
                yield
            finally:
                reply.stop()

    @contextmanager
    def _history(self) -> Iterator[History]:
        try:
            history = self._spare.pop()
        except IndexError:
            history = self._network.new_history()
        try:
            yield history
        finally:
            self._spare.append(history)


def _is_chat(prompt: object) -> TypeGuard[Messages]:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _formats(tensors: Iterable[Held]) -> str:
    """Those that the matrices have, each with its share of the weights, such as "88.5% Q8_0 + 11.5% Q4_K"."""
    counts = Counter[str]()
    for shape, content in tensors:
        if isinstance(content, list):
            counts[content[0].layout.format.name] += prod(shape)
    if len(counts) == 1:
        return next(iter(counts))
    return " + ".join(f"{100 * count / counts.total():.3g}% {name}" for name, count in counts.most_common())
