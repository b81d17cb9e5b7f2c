"""Puts a model together: traces its architecture, packs its weights, and shares out the memory."""

from typing import NamedTuple

from lanewise.engine.graph.network import Graph, Network
from lanewise.engine.layers import Scope
from lanewise.engine.layers.columns import multiplied
from lanewise.engine.layers.embedding import vocabulary_size
from lanewise.engine.layers.pooling import pool
from lanewise.engine.layers.scaling import longest_context, usual_context
from lanewise.engine.loading.budget import Budget
from lanewise.engine.loading.checkpoint import Checkpoint
from lanewise.engine.loading.contents import Contents
from lanewise.engine.loading.pooling import HAS_LOGITS, Pooling, read_pooling, without_other_heads
from lanewise.engine.loading.settings import Settings
from lanewise.engine.loading.storage import Storage
from lanewise.engine.loading.weights import Weights
from lanewise.engine.rounding import rounding_to_nearest
from lanewise.engine.scheduling.guessing.costs import PassCosts
from lanewise.engine.scheduling.scheduler import Scheduler
from lanewise.engine.state.layout import StateLayout
from lanewise.files.errors import ModelFileError
from lanewise.text import Tokenizer

_USUAL_CONTEXT = 4096  # to leave room for, unless a context is asked for
_SHARE_OF_A_TOKEN, _SHARE_WITH_EXPERTS = 0.2, 0.45  # what one more adds to a pass. With experts, it reads more weights


class Choices(NamedTuple):
    """What was asked of `load`, besides the form of the weights. A pickle holds these."""

    context: int | None = None
    threads: int | None = None
    memory: int | None = None
    chat_template: str | None = None
    pretokenizer: str | None = None
    cache: str | None = None


class Traced(NamedTuple):
    graph: Graph
    weights: Weights
    pooling: Pooling | None
    context: int


class Assembly(NamedTuple):
    scheduler: Scheduler
    tokenizer: Tokenizer | None
    contents: Contents
    layout: str
    pooling: Pooling | None


@rounding_to_nearest()
def assemble(source: str, checkpoint: Checkpoint, storage: Storage, choices: Choices) -> Assembly:
    """Everything is checked before the slow part, which is packing."""
    text_choices = {"chat_template": choices.chat_template, "pretokenizer": choices.pretokenizer}
    if not checkpoint.tokenizer and (given := [name for name, value in text_choices.items() if value is not None]):
        raise ValueError(f"{source} has no tokenizer, so it has no use for {given[0]}")
    try:
        graph, weights, pooling, context = trace(checkpoint, storage, choices.context, choices.cache)
        tokenizer = checkpoint.tokenizer(**text_choices) if checkpoint.tokenizer else None
    except ModelFileError as error:
        raise ModelFileError(f"cannot run {source}: {error}") from None
    longest = longest_context(Settings(checkpoint.settings))
    if choices.context is not None and choices.context > longest:
        raise ValueError(f"context is {choices.context:,}, and {source} was made for at most {longest:,} tokens")

    budget = Budget(storage, graph.layout, choices.memory, choices.context or min(context, _USUAL_CONTEXT))
    network = budget.arrange(lambda size: Network(graph, storage.target, storage.threads, size, context, storage.check))
    costs = PassCosts(_SHARE_WITH_EXPERTS if storage.has_experts else _SHARE_OF_A_TOKEN)
    scheduler = Scheduler(network, context, *budget.cache_limits(source, network), costs)
    storage.fill()
    name = checkpoint.architecture.name
    contents = Contents(name, checkpoint.settings, checkpoint.is_gguf, checkpoint.text_files, weights.held)
    return Assembly(scheduler, tokenizer, contents, storage.layout, pooling)


def trace(checkpoint: Checkpoint, storage: Storage, context: int | None = None, cache: str | None = None) -> Traced:
    settings = Settings(checkpoint.settings)
    pooling = read_pooling(checkpoint.architecture.name, checkpoint.settings, checkpoint.tensors)
    weights = Weights(without_other_heads(checkpoint.tensors, pooling, settings), storage)
    usual = usual_context(settings, weights)
    context = context or (min(usual, pooling.length) if pooling else usual)
    model = Scope(settings, weights, checkpoint.is_gguf, context)
    model.state = StateLayout(model.is_causal, is_int8=cache == "Q8_0")
    output = checkpoint.architecture.forward(model)
    logits = output if model.is_causal and model.settings.choice(HAS_LOGITS, True, False) else None
    pooled = pool(model, model.hidden_states[-1], pooling) if pooling else None
    if pooled and pooled is model.hidden_states[-1] and model.prediction:  # which needs that row of every token
        pooled = multiplied(pooled, 1.0)
    weights.refuse_unused()
    graph = Graph(logits, model.hidden_states, model.state, vocabulary_size(model), pooled, model.prediction)
    return Traced(graph, weights, pooling, context)
