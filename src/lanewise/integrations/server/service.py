"""The models that are served, and the queue for them."""

import asyncio
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from numbers import Integral
from pathlib import Path

from lanewise.engine.model import Drafter, Model
from lanewise.engine.reply import Reply
from lanewise.engine.sampling.options import check_number
from lanewise.integrations.server import limits
from lanewise.integrations.server.errors import ApiError
from lanewise.integrations.server.jobs import Answer, Job
from lanewise.integrations.server.metrics import Metrics


def name_of(source: str) -> str:
    """A hub name as it is. Of a path, clients are shown only the end."""
    path = os.path.expanduser(source)
    return Path(path).absolute().name.removesuffix(".gguf") if os.path.exists(path) else source


class Service:
    """Only its event loop's thread changes it."""

    def __init__(self, models: Mapping[str, Model], draft: Drafter, max_requests: int) -> None:
        self.models, self.metrics, self.started = dict(models), Metrics(models), int(time.time())
        self.most, self.taken = check_number("max_requests", max_requests, Integral, 1), 0
        if not models:
            raise ValueError("there is no model to serve")
        generating = next((model for model in models.values() if "generate" in model.tasks), None)
        if isinstance(draft, Model) and not generating:
            raise ValueError("a draft needs a model that generates")
        if generating:
            generating.generate([0], draft=draft).cancel()  # which refuses a draft that does not suit it
        others: Drafter = "auto" if isinstance(draft, Model) else draft
        self.drafts = {model: draft if model is generating else others for model in models.values()}

    def find(self, name: str | None, task: str | None) -> tuple[str, Model]:
        """By its name. Many clients send one of their own, which is taken for the only model that can do the task."""
        able = {own: model for own, model in self.models.items() if task is None or task in model.tasks}
        if name in able:
            return name, able[name]
        if name in self.models:
            raise ApiError(400, f"the model {name} cannot {task}", param="model")
        if not able:
            raise ApiError(400, f"no model here can {task}", param="model")
        if name is None or len(able) == 1:
            return next(iter(able.items()))
        raise ApiError(404, f"there is no model {name:.200}: there are {', '.join(able)}", "model_not_found", "model")

    @contextmanager
    def exchange(self) -> Iterator[Exchange]:
        exchange = Exchange(self)
        try:
            exchange.reserve(1)
            yield exchange
        finally:
            exchange.close()


class Exchange:
    """What one request holds: its places in the queue, and its replies."""

    def __init__(self, service: Service) -> None:
        self.service, self._start = service, time.monotonic()
        self._places, self._is_closed = 0, False
        self._answer: Answer | None = None

    def reserve(self, places: int) -> None:
        """So that it has this many in all."""
        service, most = self.service, min(limits.REPLIES, self.service.most)
        if places > most:
            raise ApiError(400, f"it asks for {places:,} replies, and the limit for a request is {most}")
        if service.taken - self._places + places > service.most:
            raise ApiError(
                429, f"the server has {service.taken} replies under way: try again soon", "rate_limit_exceeded"
            )
        service.taken += places - self._places
        self._places = places

    async def start(self, job: Job) -> Answer:
        name, model = self.service.find(job.model, "generate")
        self.reserve(len(job.prompts) * job.n)
        replies = await asyncio.to_thread(self._replies, model, job)  # a long prompt takes a while to tokenise

        def on_start() -> None:
            self.service.metrics.count_first_token(name, time.monotonic() - self._start)

        self._answer = Answer(name, model, replies, job.n, on_start)
        return self._answer

    def _replies(self, model: Model, job: Job) -> list[Reply]:
        """Choices take successive seeds. If nobody is left to take the replies, they are dropped, and so cancelled."""
        keywords, draft, replies = job.keywords(model), self.service.drafts[model], []
        try:
            for prompt, choice in product(job.prompts, range(job.n)):
                if self._is_closed:
                    break
                seed = {"seed": (keywords["seed"] + choice) % 2**64} if "seed" in keywords else {}
                replies.append(model.generate(prompt, draft=draft, **keywords | seed))
        except BaseException:
            for reply in replies:
                reply.cancel()
            raise
        return replies

    def close(self) -> None:
        self._is_closed = True
        self.service.taken -= self._places
        if answer := self._answer:
            for reply in answer.replies:
                reply.cancel()
            self.service.metrics.count_tokens(answer.name, answer.usage)
