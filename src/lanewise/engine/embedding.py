"""Texts to embeddings, and a query's documents to scores."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from itertools import batched

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.graph.rows import Rows
from lanewise.engine.loading.pooling import Pooling, PoolingType
from lanewise.engine.prompts import PromptReader
from lanewise.engine.rounding import rounding_to_nearest
from lanewise.engine.scheduling.generation import ContextError
from lanewise.engine.scheduling.scheduler import Scheduler
from lanewise.engine.scheduling.scoring import Pooled
from lanewise.engine.scheduling.streams import in_order
from lanewise.text.framing import Pair

_UNDER_WAY = 32  # texts: enough for short ones to fill a pass
# Qwen3-Reranker's prompt, which it was trained on.
RERANK_QUESTION = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
RERANK_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
RERANK_ANSWER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


class Embedder:
    """All the texts are read before any is run, so that a bad one costs no work."""

    def __init__(
        self, source: str, pooling: Pooling, pooled: Rows, scheduler: Scheduler, prompts: PromptReader
    ) -> None:
        self._source, self._pooling, self._scheduler, self._prompts = source, pooling, scheduler, prompts
        self._pooled, self._context = pooled, scheduler.context
        self.size = pooled.size
        self._ranks = pooling.type is PoolingType.RANK
        self._is_causal = scheduler.network.graph.layout.is_causal

    def to_embed(self, texts: Iterable[str], name: str | None, prompt: str | None, truncate: bool) -> list[Pooled]:
        if self._ranks:
            raise ValueError(f"{self._source} is a reranker, so it gives scores and not embeddings: use rerank")
        opening = self._prompt(name, prompt)
        return self._read_all("text", texts, lambda text: self._single(opening + text), truncate)

    def to_embed_tokens(self, tokens: Sequence[int]) -> Pooled:
        """They must be framed as the model frames a text. Another tokenizer's are not, and would give nonsense."""
        tokenizer = self._prompts.tokenizer
        starts = not tokenizer.adds_bos or list(tokens[:1]) == [tokenizer.bos]
        ends = not tokenizer.adds_eos or list(tokens[-1:]) == [tokenizer.eos]
        if not (tokens and starts and ends):
            raise ValueError("the tokens do not start and end as this model's do, so they are another's: send text")
        ids = self._prompts.read(tokens, True, False, {})
        return self._request(ids, len(ids))

    def to_rerank(self, query: str, documents: Iterable[str], truncate: bool) -> list[Pooled]:
        if not self._ranks:
            raise ValueError(f"{self._source} is not a reranker: use embed, and compare the embeddings")
        _check_text("query", query)
        frame = self._question if self._is_causal else self._pair
        return self._read_all("document", documents, lambda text: frame(query, text), truncate)

    def run(self, requests: list[Pooled]) -> NDArray[np.float32]:
        return self._results(in_order(self._scheduler, requests, _UNDER_WAY))

    async def run_async(self, requests: list[Pooled]) -> NDArray[np.float32]:
        for some in batched(requests, _UNDER_WAY, strict=False):
            await self._scheduler.finish(some)
        return self._results(requests)

    def _results(self, done: Iterable[Pooled | Exception]) -> NDArray[np.float32]:
        rows = []
        for request in done:
            assert isinstance(request, Pooled)
            if request.error:
                raise copy(request.error)
            rows.append(request.out[0])
        results = np.array(rows, np.float32).reshape(-1, self.size)
        if not self._ranks:
            return results
        with rounding_to_nearest():
            return results[:, 0] - results[:, 1] if self._is_causal else results[:, 0]

    def _prompt(self, name: str | None, prompt: str | None) -> str:
        named = self._pooling.prompts
        if name is not None and prompt is not None:
            raise ValueError("give either prompt_name or prompt, and not both")
        if prompt is not None:
            return _check_text("prompt", prompt)
        if name is None:
            return self._pooling.default_prompt
        if _check_text("prompt_name", name) not in named:
            known = f"it has {', '.join(named):.300}" if named else "its files have none, so pass the text as prompt"
            raise ValueError(f"{self._source} has no prompt named {name!r:.60}: {known}")
        return named[name]

    def _cased(self, text: str) -> str:
        return text.lower() if self._pooling.lowercases else text

    def _single(self, text: str) -> Pair:
        tokenizer, text = self._prompts.tokenizer, self._cased(text)
        tokens = tokenizer.encode(text, most=self._context + 1)
        if is_cut := len(tokens) > self._context:
            tokens = tokenizer.encode_cut(text, self._context)
        return Pair(tokens, len(tokens), is_cut)

    def _pair(self, query: str, document: str) -> Pair:
        first = self._cased(self._pooling.default_prompt + query)
        return self._prompts.tokenizer.encode_pair(first, self._cased(document), self._context)

    def _question(self, query: str, document: str) -> Pair:
        """If it is cut, it keeps its ending, after which the model answers."""
        tokenizer = self._prompts.tokenizer
        ending = tokenizer.encode_parts([(RERANK_ANSWER, True)])
        if (room := self._context - len(ending)) < 1:
            raise ContextError(f"the reranker's own prompt does not fit in the context of {self._context:,}")
        instruction = self._pooling.default_prompt or RERANK_INSTRUCTION
        asked = f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
        start = tokenizer.encode_parts([(RERANK_QUESTION, True), (asked, False)], room + 1)
        tokens = start[:room] + ending
        return Pair(tokens, len(tokens), len(start) > room)

    def _read_all(self, noun: str, texts: Iterable[str], read: Callable[[str], Pair], truncate: bool) -> list[Pooled]:
        if isinstance(texts, str):
            raise TypeError(f"{noun}s must be a list of texts, not one str")
        requests = []
        for index, text in enumerate(texts):
            tokens, second, is_cut = read(_check_text(f"{noun} {index}", text))
            if is_cut and not truncate:
                limit = f"the context of {self._context:,} tokens"
                raise ContextError(f"{noun} {index} does not fit in {limit}: shorten it, or ask to truncate")
            if not tokens:
                raise ValueError(f"{noun} {index} is empty, and the model needs a token")
            requests.append(self._request(self._prompts.check_ids(tokens), second))
        return requests

    def _request(self, tokens: list[int], second: int) -> Pooled:
        request = Pooled(tokens, self._pooled)
        request.second_text = second
        request.reads_first = not self._is_causal and self._pooling.type in (PoolingType.CLS, PoolingType.RANK)
        return request


def _check_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a str, not {type(text).__name__}")
    return text
