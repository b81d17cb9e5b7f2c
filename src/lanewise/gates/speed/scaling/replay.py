"""Runs a plan's bands one after another on this thread, and times each."""

from collections.abc import Sequence
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.graph.recorder import Shape
from lanewise.engine.sampling.options import Options
from lanewise.engine.sampling.sampler import Sampler
from lanewise.gates.speed.scaling.sharing import cut_into_bands
from lanewise.gates.speed.scaling.stopwatch import time_bands
from lanewise.gates.speed.scaling.weightless import Weightless
from lanewise.kernels.attention.heads import PAGE
from lanewise.kernels.sampling import Draw, Drawn
from lanewise.kernels.tokens import Token
from lanewise.runtime import Argument, Input, Step, address, fresh_pages, value_at
from lanewise.runtime.steps import Symbol

_CACHE_SIZE = 1 << 30  # of keys and values: long contexts go round it
_SAMPLING = Options(temperature=0.7, top_k=20, top_p=0.8, min_p=0.0, repetition_penalty=1.0, seed=0)

Times = list[list[float]]  # for each rank and band


@cache
def _keys_and_values() -> NDArray[np.uint8]:
    memory = fresh_pages(_CACHE_SIZE)
    memory.fill(0)
    return memory


class Replay:
    """Of a model's plan for this many threads. The weights are zeros, and all logits are random."""

    def __init__(self, model: Weightless, threads: int, rounds: int) -> None:
        self._model, self._threads, self._rounds = model, threads, rounds
        self.plan, vocabulary = model.plan(threads), model.blueprint.vocabulary
        self._sampler = Sampler(_SAMPLING, vocabulary, prompt_length=0)
        self._workspace = fresh_pages(self.plan.workspace_size)
        page_size = model.graph.layout.groups[0].page_size
        self._pages = address(_keys_and_values()) + page_size * np.arange(_CACHE_SIZE // page_size - 1)
        for memory in model.memory:
            memory.fill(0)  # until it is written to, every page is the same one
        self._known: dict[tuple[int, ...], Times] = {}

    def times(self, shape: Shape) -> list[Times]:
        """For each step. One that does not depend on the context is timed only once."""
        page_tables = np.resize(self._pages, (shape.sequences, shape.context // PAGE + 1))
        results = fresh_pages(shape.outputs * 4 * self._model.blueprint.vocabulary)
        inputs = [*self._tables(shape, page_tables), results, fresh_pages(shape.outputs * Drawn.size), self._workspace]
        times = []
        for index, step in enumerate(self.plan.steps):
            key = index, shape.tokens, value_at(step.end, shape), value_at(step.work, shape)
            if key not in self._known:
                self._randomize_logits(step, shape, inputs)
                self._known[key] = self._time_step(step, shape, inputs)
            times.append(self._known[key])
        return times

    def _tables(self, shape: Shape, page_tables: NDArray[np.int64]) -> list[NDArray[np.uint8]]:
        """Of tokens, outputs, spans and draws."""
        each = shape.tokens // shape.sequences
        tokens = [
            Token.words(id=row, position=position, row=row, page_table=address(table), last=position, type=0)
            for row, (table, position) in enumerate(product(page_tables, range(shape.context - each, shape.context)))
        ]
        draws = [Draw.words(settings=self._sampler.settings, history=0, length=0, token=0, mask=0)] * shape.outputs
        return [np.array(table, np.int64).view(np.uint8) for table in (tokens, tokens[each - 1 :: each], [], draws)]

    def _randomize_logits(self, step: Step, shape: Shape, inputs: Sequence[NDArray[np.uint8]]) -> None:
        """They decide which experts are read, and how long a draw takes. They are their kernels' first argument."""
        blueprint = self._model.blueprint
        counts = {"choose_experts": shape.tokens * blueprint.experts, "sample": shape.outputs * blueprint.vocabulary}
        if count := counts.get(step.call.name):
            number, offset = step.call.arguments[0]
            inputs[number][offset:][: 4 * count].view(np.float32)[:] = np.random.default_rng(0).normal(0, 3, count)

    def _time_step(self, step: Step, shape: Shape, inputs: Sequence[NDArray[np.uint8]]) -> Times:
        def resolve(word: Argument) -> float:
            if isinstance(word, Input):
                return address(inputs[word.number]) + word.offset
            return word.at(shape) if isinstance(word, Symbol) else word

        call = step.call._replace(arguments=[resolve(word) for word in step.call.arguments])
        ranks = cut_into_bands(step, shape, self._threads, self.plan.work_for_a_thread)
        bands = [band for own in reversed(ranks) for band in own]  # so that no rank prefetches for the next
        work = value_at(step.end, shape) * value_at(step.work, shape)
        times = dict(zip(bands, time_bands(self._model.target, call, bands, work, self._rounds), strict=True))
        return [[times[band] for band in own] for own in ranks]
