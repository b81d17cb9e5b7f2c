"""Runs a model one node of its graph at a time, on all the text at once, so that it holds only that node's weights."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np

from lanewise.engine.graph import recorder
from lanewise.engine.graph.batch import Batch
from lanewise.engine.graph.recorder import Recorder, Shape, in_order
from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.cache import Queries
from lanewise.engine.layers.embedding import Embedding
from lanewise.engine.layers.feed_forward import Mixture
from lanewise.engine.layers.latent import ByHead
from lanewise.engine.layers.linear import Linear
from lanewise.engine.loading.assembly import trace
from lanewise.engine.loading.checkpoint import Checkpoint
from lanewise.engine.loading.filling import PLAIN_FLOATS
from lanewise.engine.loading.storage import Storage
from lanewise.engine.state.arena import Arena
from lanewise.engine.state.prefixes import Block, Prefix
from lanewise.engine.state.sequence import SequenceState
from lanewise.formats import FORMATS
from lanewise.kernels.across import WIDTH
from lanewise.kernels.attention.heads import PAGE
from lanewise.ops.matrix import Matrix
from lanewise.ops.stack import Stack
from lanewise.quantizer.machine import Bytes, Floats, Machine
from lanewise.quantizer.progress import Report
from lanewise.quantizer.recipes import is_quantizable
from lanewise.quantizer.rounding.matrices import rounded
from lanewise.runtime import Input, Plan, Workspace, address, divide_up, fresh_pages
from lanewise.runtime.machine import free_memory

LONGEST_TEXT = 256  # tokens

type Texts = Sequence[Sequence[int]]
type Matrices = Mapping[str, Matrix]  # by their tensors' names


class Stream(NamedTuple):
    """Some texts on their way through one version of the model."""

    texts: Texts
    rows: dict[Rows, Floats]  # of the nodes that are still needed, for all the tokens

    def fork(self) -> Stream:
        return Stream(self.texts, dict(self.rows))

    def each_text(self) -> Iterator[Stream]:
        first = 0
        for text in self.texts:
            yield Stream([text], {node: rows[first : first + len(text)] for node, rows in self.rows.items()})
            first += len(text)


class Walk:
    """The `body` is the nodes up to the last hidden state, and the `head` is those from there to any logits."""

    def __init__(self, checkpoint: Checkpoint, machine: Machine) -> None:
        self.graph, weights, _, context = trace(checkpoint, Storage(*machine, layout=None))
        self.tensors, self.machine, self.length = checkpoint.tensors, machine, min(context, LONGEST_TEXT)
        self.hidden = self.graph.hidden_states[-1]
        self._panels = {name: held.content for name, held in weights.held.items() if isinstance(held.content, list)}
        self._names = {id(panels): name for name, panels in self._panels.items()}

        every = list(in_order([self.graph.logits or self.hidden], None))
        storing = [node for node in every if isinstance(node, Queries) and node.is_stateful]
        self._storers = {(node.cache.group, node.cache.offset): node for node in storing}
        nodes = [node for node in every if not isinstance(node, Queries)]
        middle = nodes.index(self.hidden) + 1
        self.body, self.head = nodes[:middle], nodes[middle:]
        self.matrices = {name for node in nodes for name in self.names(node)}
        pooling = in_order([self.graph.pooled], given=self.hidden) if self.graph.pooled else ()
        self.of_pooling = {name for node in pooling if node is not self.hidden for name in self.names(node)}
        self.looked_up = {name for node in nodes if isinstance(node, Embedding) for name in self.names(node)}
        self._last_user = {needed: node for node in nodes for needed in self._needs(node)}

        layout, self._largest = self.graph.layout, Shape(self.length, 0, 1, divide_up(self.length, PAGE) * PAGE)
        room = layout.size_for(self.length, self.length)
        self._state = SequenceState(layout, Arena(room, 0), Block(), Prefix([], 0))  # each text overwrites it
        self._state.reserve(self.length)
        self._workspace = Workspace(fresh_pages, 0)

    def names(self, node: Rows) -> list[str]:
        """Of its matrices."""
        return [self._names[id(stack.matrices)] for stack in stacks_of(node)]

    def steps(self, report: Report) -> Iterator[Rows]:
        """The body, and then the head's matrix. After each, it reports the share of the weights that are done."""
        nodes = self.body + self.head[:1]
        sizes = [sum(prod(self.tensors[name].shape) for name in self.names(node)) for node in nodes]
        sizes = [0 if isinstance(node, Embedding) else size for node, size in zip(nodes, sizes, strict=True)]
        for node, done in zip(nodes, accumulate(sizes), strict=True):
            yield node
            report(done / max(sum(sizes), 1))

    def check_memory(self, texts: int) -> None:
        """Raises `MemoryError` if two streams of so many texts cannot even have their widest rows."""
        needed = 2 * texts * self.length * 4 * max(node.size for node in self.body)
        if needed > (free := free_memory()):
            raise MemoryError(f"calibrating needs over {needed:,} bytes, and {free:,} are free: give fewer --tokens")

    def originals(self, node: Rows, is_exact: bool = False) -> dict[str, Matrix]:
        """Its matrices. Unless they are to be exact, large floats become Q8_0, which is three times as quick."""
        matrices = {}
        for name in self.names(node):
            tensor = self.tensors[name]
            may_round = tensor.format in PLAIN_FLOATS and is_quantizable(name, tensor.shape) and not is_exact
            format = "Q8_0" if may_round and tensor.shape[-1] % FORMATS["Q8_0"].block == 0 else tensor.format
            matrices[name] = self.machine.matrix(self.plainly(name, format), format)
        return matrices

    def plainly(self, name: str, format: str) -> Bytes:
        """A tensor's bytes with no calibration: `[parts, rows, row_bytes]`."""
        tensor = self.tensors[name]
        return np.stack([rounded(tensor, part, format, None, self.machine) for part in range(len(tensor.parts))])

    def advance(self, node: Rows, stream: Stream, matrices: Matrices) -> None:
        stream.rows[node] = self.evaluate(node, stream, matrices)
        for needed in self._needs(node):
            if self._last_user[needed] is node:
                del stream.rows[needed]

    def evaluate(self, node: Rows, stream: Stream, matrices: Matrices) -> Floats:
        needs = self._needs(node)
        plan = self._record(node, needs, matrices)
        if plan.workspace_size > self._workspace.size:
            self._workspace = Workspace(fresh_pages, plan.workspace_size)
        out, first = empty_rows(sum(map(len, stream.texts)), node.size), 0
        for text in stream.texts:
            tables, shape = (batch := self._batch(text)).lay_out()
            inputs = [address(stream.rows[needed][first:]) for needed in needs]
            plan.run_in(self._workspace, self.machine.threads, (*tables, address(out[first:]), 0, 0, *inputs), shape)
            first += len(batch.tokens)
        return out

    def outputs(self, stream: Stream, matrices: Matrices) -> Floats:
        """For a stream that has been through the body: the logits, or an encoder's hidden states."""
        stream = stream.fork()
        for node in self.head:
            self.advance(node, stream, matrices)
        return stream.rows[self.graph.logits or self.hidden]

    def _record(self, node: Rows, needs: list[Rows], matrices: Matrices) -> Plan:
        run = Recorder(*self.machine, self._largest, self.graph.layout)
        given = {needed: Input(number) for number, needed in enumerate(needs, len(recorder.INPUTS))}
        for name, matrix in matrices.items():
            self._panels[name][:] = matrix._stack
        run.record_only(self._with_queries(node), given)
        plan = run.plan(len(recorder.INPUTS) + len(needs))
        for name in matrices:
            self._panels[name].clear()
        return plan

    def _batch(self, text: Sequence[int]) -> Batch:
        batch = Batch()
        if self.graph.layout.is_causal:
            batch.add(self._state, text, len(text), draws=[])
        else:
            batch.add_whole(self._state, text, len(text), outputs=slice(0))
        return batch

    def _with_queries(self, node: Rows) -> list[Rows]:
        """There is one cache for all the texts, so attention fills it again just before it reads it."""
        queries = [each for each in node.inputs if isinstance(each, Queries)]
        storers = [self._storers[each.cache.group, each.cache.offset] for each in queries if not each.is_stateful]
        return [*storers, *queries, node]

    def _needs(self, node: Rows) -> list[Rows]:
        together = self._with_queries(node)
        return list(dict.fromkeys(needed for each in together for needed in each.inputs if needed not in together))


def stacks_of(node: Rows) -> Sequence[Stack]:
    match node:
        case Linear():
            return [weight.matrix for weight in node.weights]
        case Mixture():
            return node.stacks
        case ByHead():
            return [node.stack]
        case Embedding():
            return [node.table.matrix]
    return []


def empty_rows(count: int, size: int) -> Floats:
    """Kernels may read a vector past the end."""
    return np.empty(count * size + WIDTH, np.float32)[:-WIDTH].reshape(count, size)
