"""Turns a graph into steps. Its counts are symbols, so one plan serves every batch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lanewise.compiler import Kernel, Target
from lanewise.engine.graph.rows import Rows
from lanewise.engine.state.layout import StateLayout
from lanewise.kernels.rows import gather
from lanewise.runtime import Argument, Axis, Count, Input, Recording, Step, numa


class Shape(NamedTuple):
    """Of a batch."""

    tokens: int
    outputs: int  # the tokens whose results are wanted
    sequences: int
    context: int  # the longest, rounded up to whole pages


TOKENS, OUTPUTS, SEQUENCES, CONTEXT = map(Axis, range(len(Shape._fields)))
TOKEN_TABLE, OUTPUT_TABLE, SPAN_TABLE, DRAW_TABLE, RESULT, DRAWN, CARRIED = INPUTS = [*map(Input, range(7))]


class AcrossTokens(Rows):
    """A node that works out each output from the rows of other tokens, which are in the same pass."""


class Recorder(Recording):
    """A node is given `count` and `tokens`: all the tokens if a stateful layer depends on it, or else the outputs."""

    def __init__(self, target: Target, threads: int, largest: Shape, layout: StateLayout) -> None:
        super().__init__(largest, threads, numa.node_count(threads))
        self.target, self.layout = target, layout
        self.count: Count = TOKENS
        self.tokens = TOKEN_TABLE
        self._places: dict[Rows, Input] = {}
        self._for_all_tokens: set[Rows] = set()

    def __getitem__(self, rows: Rows) -> Input:
        """Where an input is."""
        if self.count is TOKENS or rows not in self._for_all_tokens:
            return self._places[rows]
        wanted = self.room(OUTPUTS * (4 * rows.size))
        self.for_each_row(gather, rows.size, tokens=OUTPUT_TABLE, x=self._places[rows], out=wanted)
        return wanted

    def of_all_tokens(self, rows: Rows) -> Input:
        """Where an input of an `AcrossTokens` is."""
        return self._places[rows]

    def for_each_row(self, kernel: Kernel, size: int, cost: int = 1, /, **arguments: Argument) -> None:
        """A kernel whose items are rows, compiled for their size."""
        self.add(Step(kernel.bind(self.target, size, **arguments), self.count, 16 * cost * size))

    def record(self, result: Rows, also: Sequence[Rows] = (), given: Rows | None = None) -> None:
        """Leaves the outputs' rows in RESULT. A node's room is free again after its last use.

        The nodes in `also` are run for their effects. The rows of the `given` one are in CARRIED.
        """
        nodes = list(in_order([result, *also], given))
        if given:
            self._places[given] = CARRIED
        for node in reversed(nodes):
            if node.is_stateful or node in self._for_all_tokens:
                self._for_all_tokens.update([node, *node.inputs])
            elif isinstance(node, AcrossTokens):
                self._for_all_tokens.update(node.inputs)
        last_user = {used: node for node in nodes for used in node.inputs}
        for node in nodes:
            is_for_all = node in self._for_all_tokens
            self.count, self.tokens = (TOKENS, TOKEN_TABLE) if is_for_all else (OUTPUTS, OUTPUT_TABLE)
            self._places[node] = out = RESULT if node is result else self.room(self.count * (4 * node.size), type(node))
            with self.temporary():
                node.record(self, out)
            for used in {used for used in node.inputs if last_user[used] is node and used is not given}:
                self.free(self._places[used])

    def record_only(self, nodes: Sequence[Rows], given: Mapping[Rows, Input]) -> None:
        """For every token, from inputs that are `given`. The last node's rows are left in RESULT."""
        self._places |= given
        for node in nodes:
            self._places[node] = RESULT if node is nodes[-1] else self.room(TOKENS * (4 * node.size))
            node.record(self, self._places[node])


def in_order(results: Sequence[Rows], given: Rows | None) -> Iterator[Rows]:
    """Each node that they depend on, after that node's own inputs. A network is too deep for recursion."""
    seen = {given, *results}
    for result in results:
        path = [(result, iter(result.inputs))]
        while path:
            node, inputs = path[-1]
            if unseen := next((each for each in inputs if each not in seen), None):
                seen.add(unseen)
                path.append((unseen, iter(unseen.inputs)))
            else:
                path.pop()
                yield node
