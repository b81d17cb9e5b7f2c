"""`Model`: what `load` returns."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lanewise.compiler.targets import choose_target
from lanewise.engine.checkpoint import Checkpoint
from lanewise.engine.contents import Contents, restore
from lanewise.engine.generation.batching import Outcome, Runner, in_order, run_replies, text_of
from lanewise.engine.generation.drafts import Draft, DraftModel, Lookup
from lanewise.engine.generation.options import Options, check_number, options_from
from lanewise.engine.generation.reply import ContextError, Reply
from lanewise.engine.generation.sampling import Sampler
from lanewise.engine.network import Feed, History, Network
from lanewise.engine.settings import Settings
from lanewise.engine.softmax import log_probabilities
from lanewise.engine.storage import Storage
from lanewise.engine.weights import Weights
from lanewise.files.errors import ModelFileError
from lanewise.runtime import as_array, thread_count
from lanewise.text import Tokenizer

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | NDArray[np.integer] | Messages
_CHARACTERS_TO_TRY = 16  # for each token of the context
_PROBE = "def f(x):\n    return 'Größe: 1234' # 你好"  # two vocabularies that agree on this are taken to be the same


class Model:
    """A language model. Several Python threads may use one at once."""

    def __init__(
        self, source: str, checkpoint: Checkpoint, storage: Storage, context: int | None, threads: int | None
    ) -> None:
        architecture, is_gguf = checkpoint.architecture, checkpoint.is_gguf
        settings, weights = Settings(checkpoint.settings), Weights(checkpoint.tensors, storage)
        try:
            layers, longest = architecture(settings, weights, is_gguf).layers(), settings.count("context_length")
            settings.refuse_unread()
            weights.refuse_unused()
            self._tokenizer = checkpoint.tokenizer() if checkpoint.tokenizer else None
        except ModelFileError as error:
            raise ModelFileError(f"cannot run {source}: {error}") from None
        if context is not None and context > longest:
            raise ValueError(f"context is {context:,}, and {source} was made for at most {longest:,} tokens")
        self.source, self.architecture, self.context = source, architecture.name, int(context or longest)
        self.layout = storage.fill()
        self._network = network = Network(layers, storage.target, storage.threads)
        self.nbytes, self.vocabulary = storage.nbytes, network.vocabulary
        self.threads, self.target, self._asked_threads = network.threads, network.target.name, threads
        self._contents = Contents(architecture.name, checkpoint.settings, is_gguf, checkpoint.text_files, weights.held)
        self._spare = deque[History](maxlen=1)  # the last reply's, whose start the next prompt often shares

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the whole model, so it needs none of the files."""
        return self._contents.save() | {"source": self.source, "context": self.context, "threads": self._asked_threads}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        checkpoint, storage = restore(saved), Storage(choose_target(), thread_count(saved["threads"]), None)
        Model.__init__(self, saved["source"], checkpoint, storage, saved["context"], saved["threads"])

    def __repr__(self) -> str:
        return (
            f"<Model {self.source!r}: {self.architecture}, {self.nbytes / 1e6:,.0f} MB, {self.layout}, {self.target}>"
        )

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError(f"{self.source} has no tokenizer, so it can only score token ids")
        return self._tokenizer

    def tokenize(self, text: str, *, bos: bool | None = None, special: bool = False) -> list[int]:
        """Starts with a BOS if the model wants one. Text that spells a control token stays text, unless `special`."""
        return self.tokenizer.encode(text, bos=bos, special=special)

    def tokenize_chat(self, messages: Messages, **variables: Any) -> list[int]:
        """A conversation through the chat template, which also gets `variables`, such as `tools`."""
        return self.tokenizer.encode_chat(messages, **variables)

    def detokenize(self, tokens: ArrayLike, *, special: bool = False) -> str:
        """Control tokens are left out, unless `special`."""
        return self.tokenizer.decode(self._check_ids(tokens), special=special)

    def logits(self, tokens: Prompt) -> NDArray[np.float32]:
        """`[len(tokens), vocabulary]`: row i is for the token that follows token i."""
        return self._each_position(self._tokens(tokens), self.vocabulary, None)

    def hidden_states(self, tokens: Prompt, layer: int = -1) -> NDArray[np.float32]:
        """`[len(tokens), size]`, numbered as in transformers: 0 is the embeddings, and the last is after the norm."""
        blocks = len(self._network.layers.blocks)
        check_number("layer", layer, Integral, -blocks - 1, blocks)
        return self._each_position(self._tokens(tokens), self._network.size, int(layer) % (blocks + 1))

    def log_probabilities(self, tokens: Prompt, first: int = 1) -> NDArray[np.float32]:
        """The natural logarithm of the probability of each of `tokens[first:]`, given those before it."""
        first = check_number("first", first, Integral, 1)
        ids, network, parts = self._tokens(tokens), self._network, [np.empty(0, np.float32)]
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
            options: max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, seed and stop.
        """
        return text_of(self._runner(1, draft)([self._reply(prompt, options_from(options))]))

    def chat(self, messages: Messages, **options: Any) -> Iterator[str]:
        """`generate`, for the next turn after messages such as `{"role": "user", "content": "Hello"}`."""
        self.refuse_if_vast(messages)
        return self.generate(self.tokenize_chat(messages), **options)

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
        checked, requests = options_from(options), []
        for index, prompt in enumerate(prompts):
            try:
                requests.append((self._prompt(prompt), vars(checked)))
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
        return in_order(
            requests, lambda prompt, options: self._reply(prompt, options_from(options)), self._runner(batch, draft)
        )

    def refuse_if_vast(self, prompt: object) -> None:
        """Raises `ContextError` if the start alone of a text is far too long: tokenising all of a huge one is slow."""
        enough = _CHARACTERS_TO_TRY * self.context
        match prompt:
            case str(text) | [*_, {"content": str(text)}]:  # a template may leave out parts of earlier messages
                if len(text) > 2 * enough and len(self.tokenize(text[:enough])) > 2 * self.context:
                    raise ContextError(
                        f"a text of {len(text):,} characters does not fit in the context of {self.context:,}"
                    )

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

    def _tokens(self, prompt: Any) -> list[int]:
        self.refuse_if_vast(prompt)
        if isinstance(prompt, str):
            prompt = self.tokenize(prompt)
        elif isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            prompt = self.tokenize_chat(prompt)
        if len(ids := self._check_ids(prompt)) > self.context:
            raise ContextError(f"{len(ids):,} tokens do not fit in the context of {self.context:,}")
        return ids

    def _feeds(self, ids: list[int], first_output: int) -> Iterator[tuple[int, Feed]]:
        """A new sequence, a pass at a time, each with its position."""
        history, batch = self._network.new_history(), self._network.batch
        history.reserve(len(ids))
        for start in range(0, len(ids), batch):
            piece = ids[start : start + batch]
            yield start, Feed(history, piece, min(max(start + len(piece) - first_output, 0), len(piece)))

    def _each_position(self, ids: list[int], size: int, depth: int | None) -> NDArray[np.float32]:
        out = np.empty((len(ids), size), np.float32)
        for start, feed in self._feeds(ids, 0):
            self._network.forward([feed], depth, out[start:])
        return out

    def _prompt(self, prompt: Prompt) -> list[int]:
        if not (ids := self._tokens(prompt)):
            raise ValueError("the prompt is empty, and the model needs a token to start from")
        return ids

    def _reply(self, prompt: Prompt, options: Options) -> Reply:
        return Reply(
            self._prompt(prompt), options, Sampler(options, self._network.target), self.tokenizer, self.context
        )

    def _runner(self, batch: int, draft: object) -> Runner:
        if isinstance(draft, Model):
            if draft.tokenize(_PROBE, bos=False) != self.tokenize(_PROBE, bos=False):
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
