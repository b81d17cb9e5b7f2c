"""`Model`: what `load` returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from functools import partial
from numbers import Integral
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lanewise.compiler.targets import choose_target
from lanewise.engine.embedding import Embedder
from lanewise.engine.graph.rows import Rows
from lanewise.engine.loading.assembly import Choices, assemble
from lanewise.engine.loading.checkpoint import Checkpoint
from lanewise.engine.loading.contents import restore
from lanewise.engine.loading.pooling import PoolingType
from lanewise.engine.loading.storage import Storage
from lanewise.engine.preparing import prepare
from lanewise.engine.prompts import Messages, Prompt, PromptReader, is_chat
from lanewise.engine.reply import Reply
from lanewise.engine.sampling.logprobs import MAX_TOP_LOGPROBS, Logprob
from lanewise.engine.sampling.options import GREEDY, check_number, split_options
from lanewise.engine.scheduling.generation import Generation, with_texts
from lanewise.engine.scheduling.guessing.draft_model import DraftModel
from lanewise.engine.scheduling.guessing.lookup import Lookup
from lanewise.engine.scheduling.guessing.predicted import Predicted
from lanewise.engine.scheduling.scoring import Evaluation, Readout, Scoring
from lanewise.engine.scheduling.streams import in_order
from lanewise.runtime import thread_count
from lanewise.text import Tokenizer
from lanewise.text.messages import check_conversation, ends_with_reply

_PROBE = "def f(x):\n    return 'Größe: 1234' # 你好"  # two vocabularies that agree on this are taken to be the same


type Drafter = Model | Literal["auto", "lookup"] | None


class _TextAndError(NamedTuple):
    text: str  # as far as it went
    error: Exception | None


class Outcome(_TextAndError):
    """A pair, which also has its `reply` unless the request was refused."""

    reply: Reply | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A reply belongs to its model, so a copy is only the pair."""
        return Outcome, tuple(self)


class Status(NamedTuple):
    running: int  # requests
    waiting: int
    cache_bytes: int
    passes: int  # so far


class Model:
    """A language model. Calls from any number of Python threads share its passes and its cache."""

    def __init__(self, source: str, checkpoint: Checkpoint, storage: Storage, choices: Choices) -> None:
        assembly = assemble(source, checkpoint, storage, choices)
        self._scheduler, tokenizer, self._contents, self.layout, self._pooling = assembly
        network = self._scheduler.network
        self._choices, self._graph = choices, network.graph
        self.source, self.architecture, self.context = source, checkpoint.architecture.name, self._scheduler.context
        self.vocabulary, self.nbytes = network.vocabulary, storage.nbytes
        self.threads, self.target = network.threads, network.target.name
        self._prompts = PromptReader(source, tokenizer, self.vocabulary, self.context)
        self._defaults = GREEDY | (tokenizer.sampling if tokenizer else {})

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the whole model, so it needs none of the files."""
        self._scheduler.network.check_weights()
        return self._contents.save() | self._choices._asdict() | {"source": self.source}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        checkpoint, choices = restore(saved), Choices(*map(saved.get, Choices._fields))
        storage = Storage(choose_target(), thread_count(choices.threads), None)
        Model.__init__(self, saved["source"], checkpoint, storage, choices)

    def __repr__(self) -> str:
        weights = f"{self._contents.formats()}, {self.nbytes / 1e6:,.0f} MB"
        return f"<Model {self.source!r}: {self.architecture}, {weights}, {self.layout}, {self.target}>"

    @property
    def defaults(self) -> Mapping[str, Any]:
        """What this model's files ask for as temperature, top_k, top_p, min_p and repetition_penalty."""
        return MappingProxyType(self._defaults)

    @property
    def tasks(self) -> set[str]:
        """Which of "generate", "embed" and "rerank" it can do."""
        pooled = {"rerank" if self._pooling.type is PoolingType.RANK else "embed"} if self._pooling else set()
        return pooled | ({"generate"} if self._graph.logits else set())

    @property
    def status(self) -> Status:
        scheduler = self._scheduler
        return Status(*scheduler.load, scheduler.admission.arena.nbytes, scheduler.passes)

    # Text

    @property
    def tokenizer(self) -> Tokenizer:
        return self._prompts.tokenizer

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
        return self._prompts.read(prompt, finished, special, variables)

    def detokenize(self, tokens: ArrayLike, *, special: bool = False) -> str:
        """Control tokens are left out, unless `special`."""
        return self.tokenizer.decode(self._prompts.check_ids(tokens), special=special)

    # Scoring

    def logits(self, tokens: Prompt) -> NDArray[np.float32]:
        """`[len(tokens), vocabulary]`: row i is for the token that follows token i."""
        return self._run(self._readout(tokens, self._graph.require_logits()))

    def hidden_states(self, tokens: Prompt, layer: int = -1) -> NDArray[np.float32]:
        """`[len(tokens), size]`, numbered as in transformers: 0 is the embeddings, and the last is after the norm."""
        states = self._graph.hidden_states
        layer = check_number("layer", layer, Integral, -len(states), len(states) - 1)
        request = self._readout(tokens, states[layer])
        request.shares_state = False  # it leaves the later layers' state unwritten
        return self._run(request)

    def log_probabilities(self, tokens: Prompt, first: int = 1) -> NDArray[np.float32]:
        """The natural logarithm of the probability of each of `tokens[first:]`, given those before it."""
        return self._run(self._scoring(tokens, first))

    def score_each(
        self, requests: Iterable[tuple[Prompt, int]], *, batch: int = 16
    ) -> Iterator[NDArray[np.float32] | Exception]:
        """`log_probabilities` for a stream of `(tokens, first)`, `batch` at a time. One that fails gives its error."""
        check_number("batch", batch, Integral, 1)
        done = in_order(self._scheduler, _attempts(self._scoring, requests), batch)
        return (each if isinstance(each, Exception) else each.error or each.out for each in done)

    async def prompt_logprobs(self, tokens: Prompt, top_logprobs: int = 0) -> list[Logprob]:
        """`log_probabilities` for a coroutine, with that many of the likeliest tokens beside each."""
        top_logprobs = check_number("top_logprobs", top_logprobs, Integral, 0, MAX_TOP_LOGPROBS)
        ids = self.prompt_tokens(tokens, finished=True)
        await self._scheduler.finish([request := Scoring(ids, 1, self._graph.require_logits(), top_logprobs)])
        if request.error:
            raise copy(request.error)
        scores = enumerate(request.out.tolist(), 1)
        return [Logprob(ids[position], score, request.tops.get(position, {})) for position, score in scores]

    def _readout(self, prompt: Prompt, result: Rows) -> Readout:
        awaits_reply = is_chat(prompt) and not ends_with_reply(prompt)
        return Readout(self.prompt_tokens(prompt, finished=not awaits_reply), result)

    def _scoring(self, prompt: Prompt, first: int) -> Scoring:
        first = check_number("first", first, Integral, 1)
        return Scoring(self.prompt_tokens(prompt, finished=True), first, self._graph.require_logits())

    def _run(self, request: Evaluation) -> NDArray[np.float32]:
        self._scheduler.add(request)
        self._scheduler.run_to_end(request)
        if request.error:
            raise copy(request.error)
        return request.out

    # Embedding

    @property
    def prompts(self) -> Mapping[str, str]:
        """What this model's files offer `embed` to put before a text, by name."""
        return MappingProxyType(self._pooling.prompts if self._pooling else {})

    def embed(
        self, texts: Iterable[str], *, prompt_name: str | None = None, prompt: str | None = None, truncate: bool = False
    ) -> NDArray[np.float32]:
        """`[len(texts), size]`, pooled and normalised as the model's own settings say.

        Args:
            prompt_name: one of `prompts`, such as "query", to put before each text. By default, the model's choice.
            prompt: what to put before each text, in place of that.
            truncate: cuts the end off a text that is longer than `context`, which otherwise raises `ContextError`.
        """
        return self.embedder.run(self.embedder.to_embed(texts, prompt_name, prompt, truncate))

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """Each document's raw score: the higher, the better it answers the query. `truncate` is as for `embed`."""
        return self.embedder.run(self.embedder.to_rerank(query, documents, truncate))

    @property
    def embedder(self) -> Embedder:
        if self._pooling is None or self._graph.pooled is None:
            cause = "its attention is causal, and its files do not give its pooling_type as the last token"
            raise ValueError(f"{self.source} is for generating, and cannot embed or rerank: {cause}")
        return Embedder(self.source, self._pooling, self._graph.pooled, self._scheduler, self._prompts)

    # Generating

    def generate(self, prompt: Prompt, *, draft: Drafter = "auto", **options: Any) -> Reply:
        """Continues a text or some tokens.

        Args:
            prompt: text, token ids, or messages as for `chat`.
            draft: where guesses at the next tokens come from: "lookup" for the text so far, "auto" for that and any
                layer that the model has for guessing, a smaller model with the same vocabulary, or None. It changes
                the speed, and never the text.
            options: max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty,
                frequency_penalty, logit_bias, ignore_eos, seed, stop, top_logprobs, and a schema, a regex or a grammar.
                With `special=True`, the control tokens that a text spells are read as such. With a `suffix`, it
                gives what lies between the text and that.
        """
        self._check_draft(draft)
        request = self._generation(draft, prompt, options)
        reply = Reply(self._scheduler, request)
        self._scheduler.add(request)
        return reply

    def chat(self, messages: Messages, **options: Any) -> Reply:
        """`generate`, for the next turn after messages such as `{"role": "user", "content": "Hello"}`.

        It also takes tools, tool_choice, parallel_tool_calls, reason_first, documents, chat_template,
        continue_final_message and the template's own variables.
        """
        check_conversation(messages)
        return self.generate(messages, **options)

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        batch: int = 16,
        draft: Drafter = "auto",
        **options: Any,
    ) -> list[str]:
        """Each prompt's text, just as `generate` gives it, with up to `batch` of them in each pass."""
        if isinstance(prompts, str):
            raise TypeError("prompts must be a list of prompts, not one str")
        self._check_draft(draft)
        check_number("batch", batch, Integral, 1)
        split_options(options)  # so that a bad option is not blamed on a prompt
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                requests.append(self._generation(draft, prompt, options))
            except (TypeError, ValueError) as error:
                raise type(error)(f"prompt {index}: {error}") from None
        outcomes = [(text, error) for text, error in map(self._outcome, in_order(self._scheduler, requests, batch))]
        for index, (_, failure) in enumerate(outcomes):
            if failure:
                raise with_texts(type(failure)(f"prompt {index}: {failure}"), [text for text, _ in outcomes])
        return [text for text, _ in outcomes]

    def generate_each(
        self,
        requests: Iterable[tuple[Prompt, Mapping[str, Any]]],
        *,
        batch: int = 16,
        draft: Drafter = "auto",
    ) -> Iterator[Outcome]:
        """`generate_many` as a stream, where each prompt has its own options, and one that fails spoils no other.

        It reads the requests as it needs them, and gives their outcomes in order.
        """
        check_number("batch", batch, Integral, 1)
        self._check_draft(draft)
        done = in_order(self._scheduler, _attempts(partial(self._generation, draft), requests), batch)
        return (self._outcome(each) for each in done)

    def _outcome(self, done: Generation | Exception) -> Outcome:
        if isinstance(done, Exception):
            return Outcome("", done)
        outcome = Outcome(done.text, done.ending.error)
        outcome.reply = Reply(self._scheduler, done)
        return outcome

    def _generation(self, draft: object, prompt: Prompt, given: Mapping[str, Any]) -> Generation:
        request = prepare(self._prompts, self._graph.require_logits(), self._defaults, prompt, given)
        if isinstance(draft, Model):
            request.draft = DraftModel(draft._scheduler, request.options, request.prompt_length, self.vocabulary)
        elif draft == "auto" and (predictor := self._scheduler.predictor):
            request.draft = Predicted(predictor, request.options)
        elif draft:
            request.draft = Lookup()
        return request

    def _check_draft(self, draft: object) -> None:
        self._graph.require_logits()
        if isinstance(draft, Model):
            draft._graph.require_logits()
            if draft.tokenize(_PROBE, bos=False, eos=False) != self.tokenize(_PROBE, bos=False, eos=False):
                raise ValueError(f"the draft model {draft.source} does not have the vocabulary of {self.source}")
        elif draft not in (None, "auto", "lookup"):
            raise ValueError(f"draft must be 'auto', 'lookup', a loaded model or None, not {draft!r}")


def _attempts[T](make: Callable[..., T], requests: Iterable[tuple[Any, ...]]) -> Iterator[T | Exception]:
    for request in requests:
        try:
            yield make(*request)
        except (TypeError, ValueError) as error:
            yield error
