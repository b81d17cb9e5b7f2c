"""OpenAI's `/v1/embeddings`, and `/v1/rerank` as Cohere and Jina have it."""

import asyncio
from base64 import b64encode
from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, StrictInt

from lanewise.engine.embedding import Embedder
from lanewise.engine.reply import Usage
from lanewise.engine.scheduling.scoring import Pooled
from lanewise.integrations.server import limits
from lanewise.integrations.server.body import Body, Many
from lanewise.integrations.server.service import Exchange
from lanewise.integrations.server.wire import Json

type Tokens = Annotated[Many[StrictInt], Field(min_length=1)]
type Several[T] = Annotated[Many[T], Field(min_length=1, max_length=limits.TEXTS)]


class Embedding(Body):
    harmless = frozenset({"user"})
    model: str | None = None
    input: str | Tokens | Several[str] | Several[Tokens]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool = False

    def requests(self, embedder: Embedder) -> list[Pooled]:
        if self.dimensions not in (None, embedder.size):
            raise ValueError(f"dimensions must be this model's own {embedder.size}")
        several = isinstance(self.input, list) and not isinstance(self.input[0], int)
        inputs = self.input if several else [self.input]
        if isinstance(inputs[0], str):
            return embedder.to_embed(inputs, self.prompt_name, None, self.truncate)  # type: ignore[arg-type]
        if self.prompt_name or self.truncate:
            raise ValueError("prompt_name and truncate go with texts, and not with tokens")
        return [*map(embedder.to_embed_tokens, inputs)]  # type: ignore[arg-type]


class Document(Body):
    text: str


class Ranking(Body):
    harmless = frozenset({"user"})
    model: str | None = None
    query: str
    documents: Several[str | Document]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False
    truncate: bool = False

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def requests(self, embedder: Embedder) -> list[Pooled]:
        return embedder.to_rerank(self.query, self.texts, self.truncate)


async def embed(exchange: Exchange, embedding: Embedding) -> Json:
    about, rows = await _run(exchange, embedding.model, "embed", embedding.requests)
    is_packed = embedding.encoding_format == "base64"
    vectors = [b64encode(row.tobytes()).decode() if is_packed else row.tolist() for row in rows]
    return about | {"data": [{"object": "embedding", "index": i, "embedding": each} for i, each in enumerate(vectors)]}


async def rerank(exchange: Exchange, ranking: Ranking) -> Json:
    about, scores = await _run(exchange, ranking.model, "rerank", ranking.requests)
    best, texts = np.argsort(-scores, kind="stable")[: ranking.top_n].tolist(), ranking.texts
    results: list[Json] = [{"index": index, "relevance_score": float(scores[index])} for index in best]
    if ranking.return_documents:
        results = [result | {"document": {"text": texts[result["index"]]}} for result in results]
    return about | {"results": results}


async def _run(
    exchange: Exchange, asked: str | None, task: str, read: Callable[[Embedder], list[Pooled]]
) -> tuple[Json, NDArray[np.float32]]:
    name, model = exchange.service.find(asked, task)
    requests = await asyncio.to_thread(read, embedder := model.embedder)
    results, count = await embedder.run_async(requests), sum(len(each.tokens) for each in requests)
    if not np.isfinite(results).all():
        raise ValueError("the model's results are not finite")
    exchange.service.metrics.count_tokens(name, Usage(count, 0, 0))
    return {"object": "list", "model": name, "usage": {"prompt_tokens": count, "total_tokens": count}}, results
