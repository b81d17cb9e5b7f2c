"""Adds an adapter's tensors to a checkpoint: `NAME.lora_a.weight`, `NAME.lora_b.weight` and `NAME.lora_b.scale`."""

import os
import re

import numpy as np

from lanewise.engine.loading.checkpoint import Checkpoint
from lanewise.engine.loading.filling import PLAIN_FLOATS, as_floats
from lanewise.engine.loading.huggingface import in_gguf_terms
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models.architecture import Order
from lanewise.files.adapters import Adapter, LowRank, adapter_files, read_adapter
from lanewise.files.errors import ModelFileError
from lanewise.files.stored import Stored

# An embedding is looked up, and not multiplied. A latent's keys are used transposed.
_NOT_ADAPTED = re.compile(r".*(_embd|token_types|attn_kv_b)")
_IN_A_BLOCK = re.compile(r"blk\.(\d+)\.(.*)")


def with_adapter(checkpoint: Checkpoint, source: str | os.PathLike[str]) -> Checkpoint:
    tensors, files = dict(checkpoint.tensors), adapter_files(source)
    try:
        adapter = read_adapter(files)
        for name, term in in_its_terms(checkpoint, adapter).items():
            check_fit(checkpoint, name, term)
            if checkpoint.is_gguf != (adapter.architecture is not None):
                term = in_its_order(checkpoint, name, term)
            tensors[f"{name}.lora_a.weight"], tensors[f"{name}.lora_b.weight"] = term.a, term.b
            tensors[f"{name}.lora_b.scale"] = Stored.of_floats("alpha", [term.scale] * len(term.b.parts))
    except ModelFileError as error:
        raise ModelFileError(f"cannot apply the adapter {source}: {error}") from None
    return checkpoint._replace(tensors=tensors)


def in_its_terms(checkpoint: Checkpoint, adapter: Adapter, is_merged: bool = False) -> dict[str, LowRank]:
    """Each B is renamed, stacked and cut up as the matrix that it is for was. It keeps its own name, to find its A."""
    architecture, terms = checkpoint.architecture, adapter.modules
    if adapter.architecture not in (None, architecture.name):
        raise ModelFileError(f"it is for {adapter.architecture!r:.60}, and the model is {architecture.name}")
    a_of = {f"{module}.weight": term.a for module, term in terms.items()}
    b_of = {f"{module}.weight": term.b for module, term in terms.items()}
    if adapter.architecture is None:
        a_of, b_of = in_gguf_terms(a_of, architecture), in_gguf_terms(b_of, architecture)
    refused = next((b for name, b in b_of.items() if _NOT_ADAPTED.fullmatch(name.removesuffix(".weight"))), None)
    if refused and not is_merged:
        raise ModelFileError(f"lanewise has no use for its tensor {refused.name!r}: merge it into its model")
    if not b_of:
        raise ModelFileError("it has nothing for the language model")
    if len({term.scale for module, term in terms.items() if ".experts." in module}) > 1:
        raise ModelFileError("its alpha_pattern gives experts different scales: merge it into its model")
    partners = {b.name: a_of[name] for name, b in b_of.items()}
    scales = {term.b.name: term.scale for term in terms.values()}
    in_use = {name: b for name, b in b_of.items() if name in checkpoint.tensors}
    architecture.rearrange(b_of, Settings(checkpoint.settings))
    b_of = in_use | b_of  # a reranker's pooler would seem spare, with no classifier beside it
    own = ((name.removesuffix(".weight"), b) for name, b in b_of.items() if b.name in partners)
    return {name: LowRank(partners[b.name], b, scales[b.name]) for name, b in own}


def check_fit(checkpoint: Checkpoint, name: str, term: LowRank) -> None:
    if not (matrix := checkpoint.tensors.get(f"{name}.weight")):
        raise ModelFileError(f"the model has no matrix for its tensor {term.b.name!r}")
    if (shape := (*term.b.shape[:-1], term.a.shape[-1])) != matrix.shape:
        raise ModelFileError(f"it is for another model: its {name} has shape {shape}, and the model's {matrix.shape}")


def in_its_order(checkpoint: Checkpoint, name: str, term: LowRank) -> LowRank:
    """For an adapter and a model of which only one has been through the converter."""
    place, shape = _IN_A_BLOCK.fullmatch(name), checkpoint.tensors[f"{name}.weight"].shape
    order = place and checkpoint.architecture.gguf_order(Settings(checkpoint.settings), int(place[1]), place[2], shape)
    if not order:
        return term
    if not checkpoint.is_gguf:
        order = Order(np.argsort(order.indices), order.axis)
    return term._replace(a=_reordered(term.a, order)) if order.axis else term._replace(b=_reordered(term.b, order))


def _reordered(tensor: Stored, order: Order) -> Stored:
    if not order.axis:
        return tensor.derive(tensor.shape, lambda part: part[order.indices])
    if tensor.format not in PLAIN_FLOATS:
        raise ModelFileError(f"its tensor {tensor.name!r} is {tensor.format}, so it needs the model's GGUF file")
    return tensor.derive(tensor.shape, lambda part: as_floats(part, tensor.format)[:, order.indices], "F32")
