"""What Prometheus is told. None of it comes from a prompt."""

from collections.abc import Mapping
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from lanewise.engine.model import Model
from lanewise.engine.reply import Usage

_SECONDS = 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500
_GAUGES = {
    "running": ("requests_running", "Requests that have a place in the cache"),
    "waiting": ("requests_waiting", "Requests that wait for a place, or for their readers"),
    "cache_bytes": ("cache_bytes", "Memory that the cache has taken"),
}


class Metrics:
    def __init__(self, models: Mapping[str, Model]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="lanewise", registry=self.registry)
        gauge = partial(Gauge, namespace="lanewise", registry=self.registry)
        histogram = partial(Histogram, namespace="lanewise", registry=self.registry, buckets=_SECONDS)
        self._requests = counter("requests", "Requests that have ended. 499 is a hang-up", ["path", "status"])
        self._seconds = histogram("request_seconds", "From a request's start to its end", ["path"])
        self._first_token = histogram("first_token_seconds", "From a request's start to its first token", ["model"])
        self._tokens = [counter(name, name.replace("_", " ").capitalize(), ["model"]) for name in Usage._fields]
        for field, (name, meaning) in _GAUGES.items():
            by_model = gauge(name, meaning, ["model"])
            for label, model in models.items():
                by_model.labels(label).set_function(partial(_status, model, field))

    def count_request(self, path: str, status: int, seconds: float) -> None:
        self._requests.labels(path, status).inc()
        self._seconds.labels(path).observe(seconds)

    def count_first_token(self, model: str, seconds: float) -> None:
        self._first_token.labels(model).observe(seconds)

    def count_tokens(self, model: str, usage: Usage) -> None:
        for counter, count in zip(self._tokens, usage, strict=True):
            counter.labels(model).inc(count)


def _status(model: Model, field: str) -> float:
    return float(getattr(model.status, field))
