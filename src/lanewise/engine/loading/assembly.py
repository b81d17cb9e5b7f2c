"""Puts a model together: traces its architecture, packs its weights, and shares out the memory."""

from typing import NamedTuple

from lanewise.engine.graph.network import Graph, Network
from lanewise.engine.layers import Scope
from lanewise.engine.layers.scaling import longest_context
from lanewise.engine.loading.checkpoint import Checkpoint
from lanewise.engine.loading.contents import Contents
from lanewise.engine.loading.settings import Settings
from lanewise.engine.loading.storage import Storage
from lanewise.engine.loading.weights import Weights
from lanewise.engine.rounding import rounding_to_nearest
from lanewise.engine.scheduling.scheduler import Scheduler
from lanewise.files.errors import ModelFileError
from lanewise.kernels.attention.heads import PAGE
from lanewise.kernels.multiply import MAX_TOKENS
from lanewise.runtime.machine import free_memory
from lanewise.text import Tokenizer

_USUAL_CONTEXT = 4096  # to leave room for, unless a context is asked for
_MOST_IN_A_PASS = 512
_WORTH_KEEPING = 32_768  # tokens, or two contexts if that is more
_SNAPSHOTS_WORTH_KEEPING = 64


class Choices(NamedTuple):
    """What was asked of `load`, besides the form of the weights. A pickle holds these."""

    context: int | None = None
    threads: int | None = None
    memory: int | None = None
    chat_template: str | None = None
    pretokenizer: str | None = None


class Assembly(NamedTuple):
    scheduler: Scheduler
    tokenizer: Tokenizer | None
    contents: Contents
    layout: str


@rounding_to_nearest()
def assemble(source: str, checkpoint: Checkpoint, storage: Storage, choices: Choices) -> Assembly:
    """Everything is checked before the slow part, which is packing."""
    text_choices = {"chat_template": choices.chat_template, "pretokenizer": choices.pretokenizer}
    if not checkpoint.tokenizer and (given := [name for name, value in text_choices.items() if value is not None]):
        raise ValueError(f"{source} has no tokenizer, so it has no use for {given[0]}")
    weights = Weights(checkpoint.tensors, storage)
    try:
        graph, longest = trace(checkpoint, weights), longest_context(Settings(checkpoint.settings))
        tokenizer = checkpoint.tokenizer(**text_choices) if checkpoint.tokenizer else None
    except ModelFileError as error:
        raise ModelFileError(f"cannot run {source}: {error}") from None
    if choices.context is not None and choices.context > longest:
        raise ValueError(f"context is {choices.context:,}, and {source} was made for at most {longest:,} tokens")

    context = choices.context or longest
    cache = graph.layout.size_for(choices.context or min(longest, _USUAL_CONTEXT), _MOST_IN_A_PASS)
    layout = storage.fill(choices.memory, spare=cache)
    tokens = pass_size(storage.threads, storage.has_experts or storage.maps_weights)
    network = Network(graph, storage.target, storage.threads, tokens, context, storage.check)
    scheduler = Scheduler(network, context, *_budget(source, network, storage, choices.memory))
    name, settings = checkpoint.architecture.name, checkpoint.settings
    contents = Contents(name, settings, checkpoint.is_gguf, checkpoint.text_files, weights.held)
    return Assembly(scheduler, tokenizer, contents, layout)


def trace(checkpoint: Checkpoint, weights: Weights) -> Graph:
    model = Scope(Settings(checkpoint.settings), weights, checkpoint.is_gguf)
    logits = checkpoint.architecture.forward(model)
    weights.refuse_unused()
    return Graph(logits, model.hidden_states, model.state)


def pass_size(threads: int, gains_from_more: bool) -> int:
    """The most tokens in a pass. A request that arrives waits for one to end, so it is no longer than is useful.

    A product takes a tile at a time. But an expert sees only some of the tokens, and a disk is slow to read.
    """
    return _MOST_IN_A_PASS if gains_from_more else min(MAX_TOKENS * max(threads // 4, 1), _MOST_IN_A_PASS)


def _budget(source: str, network: Network, storage: Storage, memory: int | None) -> tuple[int, int]:
    """The `Arena`'s limit, and how much of that it may fill with prefixes that nothing is using."""
    layout, largest = network.graph.layout, network.largest
    least = layout.size_for(PAGE, largest.tokens)
    if memory is not None:
        if (limit := memory - storage.nbytes - network.nbytes) < least:
            raise MemoryError(f"memory is {memory:,} bytes, and {source} needs at least {memory - limit + least:,}")
        return limit, limit
    limit = max(free_memory() * 9 // 10 - network.nbytes, least)
    tokens = max(_WORTH_KEEPING, 2 * largest.context)
    useful = layout.size_for(tokens, tokens) + _SNAPSHOTS_WORTH_KEEPING * layout.recurrent_size
    return limit, min(limit // 3, useful)
