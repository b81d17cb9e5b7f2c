"""A folder's tensors as a GGUF file has them. All are views, or are made when they are asked for."""

import re
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.decimals import exponential
from lanewise.engine.layers.delta_net import columns_by_group
from lanewise.engine.layers.recurrent import LARGEST_LOGARITHM, scan_sizes
from lanewise.engine.loading.checkpoint import Checkpoint
from lanewise.engine.loading.filling import as_floats
from lanewise.engine.loading.pooling import read_pooling, without_other_heads
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models.architecture import Order, Tensors
from lanewise.files.mapping import read
from lanewise.files.safetensors import read_safetensors
from lanewise.files.stored import Derived, Stored

type Floats = NDArray[np.float32]

# What loading makes of tensors that a file has just as a folder does, and their names in the file.
AS_SAVED = {
    "phi3": {r"\.ffn_(gate|up)\.": ".ffn_up."},
    "gemma4": {
        r".*per_layer_model_proj\.": "per_layer_model_proj.",
        r"\.ffn_gate_inp_norm\.weight": ".ffn_gate_inp.scale",
        r"\.ffn_(gate|up)_exps\.": ".ffn_gate_up_exps.",
    },
}
_FUSED_IN_QWEN35 = {"attn_qkv": ("attn_gate", "attn_qkv_gate"), "ssm_beta": ("ssm_alpha", "ssm_beta_alpha")}
_NORMS_LESS_ONE = "gemma2", "gemma3", "gemma-embedding", "qwen35", "qwen35moe", "qwen3next"
_MAMBAS = "granitehybrid", "nemotron_h"
_ALWAYS_F32 = "ffn_gate_inp", "ffn_gate_inp_shexp", "position_embd", "token_types", "ssm_conv1d", "shortconv.conv"
_BANDS = 64  # to read a large matrix in
_NAME = re.compile(r"(?:blk\.(?P<block>\d+)\.)?(?P<part>.*)\.(?P<kind>\w+)")


def file_tensors(checkpoint: Checkpoint, folder: Path) -> Tensors:
    architecture, settings = checkpoint.architecture, Settings(checkpoint.settings)
    pooling = read_pooling(architecture.name, checkpoint.settings, checkpoint.tensors)
    tensors = without_other_heads(checkpoint.tensors, pooling, settings)
    if architecture.name in AS_SAVED:
        tensors = _as_saved(tensors, AS_SAVED[architecture.name], read_safetensors(folder))
    if architecture.name == "gemma2" and _output_is_a_copy(tensors):
        del tensors["output.weight"]  # which llama.cpp would refuse
    if architecture.name == "qwen3next":
        cut_delta_inputs(tensors, settings)
    return dict(pair for name in sorted(tensors, key=_place) for pair in _converted(checkpoint, name, tensors[name]))


def _output_is_a_copy(tensors: Tensors) -> bool:
    table, output = tensors["token_embd.weight"], tensors.get("output.weight")
    if not output or output.format != table.format:
        return False
    bands = zip(*(np.array_split(each.parts[0], _BANDS) for each in (table, output)), strict=True)
    return all(np.array_equal(read(first), read(second)) for first, second in bands)


def _as_saved(tensors: Tensors, renamings: dict[str, str], saved: Tensors) -> Tensors:
    """A piece keeps the name of the tensor that it was cut from."""
    restored = dict(tensors)
    for (name, tensor), (pattern, renamed) in product(tensors.items(), renamings.items()):
        is_one_expert = len(tensor.shape) == 3 and len(saved[tensor.name].shape) == 2
        if re.search(pattern, name) and not is_one_expert:
            del restored[name]
            restored[re.sub(pattern, renamed, name)] = saved[tensor.name]
    return restored


def with_fused_inputs(tensors: Tensors) -> Tensors:
    """Dense Qwen 3.5's matrices that take the same input, end to end."""
    fused = dict(tensors)
    for (name, first), (part, (other, both)) in product(tensors.items(), _FUSED_IN_QWEN35.items()):
        if name.endswith(f".{part}.weight"):
            del fused[name]
            fused[name.replace(part, both)] = _joined(first, fused.pop(name.replace(part, other)))
    return {name: fused[name] for name in sorted(fused, key=_place)}


def _joined(*matrices: Stored) -> Stored:
    if len({each.format for each in matrices}) > 1:
        matrices = tuple(_mapped(each, each.shape) for each in matrices)
    first, rows = matrices[0], sum(each.shape[0] for each in matrices)
    parts = Derived(1, lambda _: np.concatenate([read(each.parts[0]) for each in matrices]), first.origin)
    return first._replace(shape=(rows, first.shape[1]), parts=parts)


def _place(name: str) -> tuple[bool, int, str]:
    """The embeddings and the like, then block by block, and then the output."""
    block = re.match(r"blk\.(\d+)", name)
    return name.startswith(("output", "cls", "dense")), int(block[1]) if block else -1, name


def cut_delta_inputs(tensors: Tensors, settings: Settings) -> None:
    """Qwen3-Next saves each group's queries, keys, values and gates together."""
    sizes = scan_sizes(settings)
    widths = sizes.keys_width, sizes.keys_width, sizes.width, sizes.width
    queries, keys, values, gates = columns_by_group(0, widths, sizes.groups)
    for name in [name for name in tensors if name.endswith(".ssm_in.weight")]:
        whole = tensors.pop(name)
        whole.require_shape(sum(widths), whole.shape[-1])
        for part, rows in ("attn_qkv", queries + keys + values), ("attn_gate", gates):
            tensors[name.replace("ssm_in", part)] = _taken(whole, Order(np.array(rows)))


def _converted(checkpoint: Checkpoint, name: str, tensor: Stored) -> Iterator[tuple[str, Stored]]:
    architecture, settings = checkpoint.architecture, Settings(checkpoint.settings)
    match = _NAME.fullmatch(name)
    assert match
    block, part, kind = match.groups()
    order = None
    if block and kind != "scale" and part != "ssm_norm":
        order = architecture.gguf_order(settings, int(block), part, tensor.shape)
    if kind == "weight" and len(tensor.shape) > 1 and part not in _ALWAYS_F32:
        yield name, _taken(tensor, order) if order else tensor
        return
    floats = _as_f32(checkpoint, part, tensor)
    if order:
        floats = _mapped(floats, floats.shape, lambda values: values[order.indices])
    yield f"blk.{block}.{part}" if part in ("ssm_a", "ssm_d") else name, floats


def _as_f32(checkpoint: Checkpoint, part: str, tensor: Stored) -> Stored:
    architecture, settings = checkpoint.architecture.name, Settings(checkpoint.settings)
    length, is_mamba = tensor.shape[0], architecture in _MAMBAS
    match part:
        case "ssm_a":
            return _mapped(tensor, (length, 1) if is_mamba else (length,), _rates)
        case "ssm_d":
            return _mapped(tensor, (length, 1))
        case "ssm_norm":
            groups = settings.count("ssm.group_count")
            return _mapped(tensor, (groups, length // groups) if is_mamba else (length,))
        case "ssm_conv1d" | "shortconv.conv" if len(tensor.shape) == 3:
            return _mapped(tensor, (length, tensor.shape[-1]))
        case "position_embd":
            tensor = tensor.rows(settings.count("position_offset", 0, least=0), length)
        case "token_types" if not settings.choice("has_token_types", True, False):
            tensor = tensor.rows(0, 1)
        case _ if part.endswith("norm") and architecture in _NORMS_LESS_ONE:
            return _mapped(tensor, tensor.shape, lambda weights: weights + np.float32(1))
    return _mapped(tensor, tensor.shape)


def _rates(logarithms: Floats) -> Floats:
    return np.array([-exponential(each) for each in np.minimum(logarithms, LARGEST_LOGARITHM).tolist()], np.float32)


def _mapped(tensor: Stored, shape: tuple[int, ...], change: Callable[[Floats], Floats] = np.asarray) -> Stored:
    """As F32, in one part."""

    def make(_: int) -> Floats:
        floats = np.concatenate([as_floats(part, tensor.format) for part in tensor.parts])
        return change(floats.reshape(tensor.shape)).reshape(-1, shape[-1])

    return Stored(tensor.name, "F32", shape, Derived(1, make, tensor.origin))


def _taken(matrix: Stored, order: Order) -> Stored:
    """Some of its rows or columns, in the same format. Columns need one whose blocks are single weights."""
    rows, columns = matrix.shape
    if not order.axis:
        return matrix.derive((len(order.indices), columns), lambda part: part[order.indices])
    return matrix.derive(matrix.shape, lambda part: part.reshape(rows, columns, -1)[:, order.indices].reshape(rows, -1))
