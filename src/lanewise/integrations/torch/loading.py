"""`from_gguf`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn

from lanewise.engine.loading.checkpoint import read_language_model
from lanewise.files.errors import ModelFileError
from lanewise.files.mapping import read
from lanewise.files.stored import Stored
from lanewise.formats import FORMATS
from lanewise.integrations.torch.config import read_config
from lanewise.integrations.torch.fused import fuse
from lanewise.integrations.torch.modules import Experts, Linear
from lanewise.integrations.torch.naming import find_naming
from lanewise.integrations.torch.replacing import has_experts, has_matrix, matrix_of, packed_like, replace
from lanewise.integrations.torch.weights import Weights
from lanewise.kernels.panels.layout import LAYOUTS
from lanewise.ops.matrix import Matrix


def from_gguf(path: str | os.PathLike[str], dtype: torch.dtype = torch.float32, *, layout: str = "compact") -> Any:
    """A transformers model for inference, whose linear layers, embeddings and experts stay packed.

    Args:
        path: a .gguf file, or any one of its shards.
        dtype: of the activations, the cache and the few weights that are not packed.
        layout: "compact" or "expanded", as for `Matrix`.
    """
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}")
    if layout not in LAYOUTS or layout == "mapped":
        raise ValueError(f"layout must be 'compact' or 'expanded', not {layout!r}")
    file, settings, tensors = read_language_model(Path(path))
    try:
        model = _empty_model(read_config(file.metadata, settings, tensors), dtype)
        _Loader(model, file.metadata["general.architecture"], tensors, layout).fill()
    except ModelFileError as error:
        raise ModelFileError(f"cannot load {path}: {error}") from None
    fuse(model)
    model.name_or_path = model.config.name_or_path = str(path)
    return model.requires_grad_(False).eval()


def _empty_model(config: Any, dtype: torch.dtype) -> Any:
    """Its parameters take no memory. Its buffers, such as rotary frequencies, have their values."""
    kind: Any = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    if (config.architectures or [""])[0].endswith("EncoderModel"):
        kind = transformers.AutoModelForTextEncoding
    with torch.device("meta"):
        model = kind.from_config(config, dtype=dtype)
    for module in model.modules():
        if buffers := dict(module.named_buffers(recurse=False)):
            for name, buffer in buffers.items():
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
            model._init_weights(module)
    return model


class _Loader:
    """Every tensor of the file must find a place, and every parameter a tensor."""

    def __init__(self, model: Any, architecture: str, tensors: dict[str, Stored], layout: str) -> None:
        if "output.weight" in tensors and (head := model.get_output_embeddings()):  # even if the config ties it
            head.weight = nn.Parameter(torch.empty_like(head.weight))
        self.model, self.layout, self.naming = model, layout, find_naming(architecture, model)
        self.places: dict[str, Tensor] = model.state_dict(keep_vars=True)
        targets = {name: self.naming.target(name) or "" for name in tensors}
        # transformers has no module for a multi-token prediction block, and `input_scale` is for GPUs.
        self.unused = {
            name: tensor
            for name, tensor in tensors.items()
            if not (targets[name].startswith("mtp.") or name.endswith(".input_scale"))
        }
        # By parameter, so that tied ones are found under either name.
        self.sources = {self.places[target]: name for name, target in targets.items() if target in self.places}

    def fill(self) -> None:
        modules = dict(self.model.named_modules())
        for name, module in modules.items():
            if name.endswith(".experts") and not has_experts(module):
                raise ModelFileError(f"its experts, {type(module).__name__}, are not plain SwiGLU layers")
        layers = {name: module for name, module in modules.items() if has_matrix(module)}
        experts = {name: module for name, module in modules.items() if has_experts(module)}
        to_pack = {module.weight for module in layers.values()}
        to_pack |= {parameter for module in experts.values() for parameter in module.parameters()}
        self._fill_floats({name: place for name, place in self.places.items() if place not in to_pack})

        replacements: dict[nn.Module, nn.Module] = {}
        packed: dict[Tensor, tuple[Weights, Tensor | None]] = {}
        # A matrix is in memory twice while it is packed, so the largest go first, while little else is.
        for name, module in sorted(layers.items(), key=lambda item: -item[1].weight.numel()):
            if module.weight not in packed:
                source, shape = self._source(f"{name}.weight"), tuple(matrix_of(module).shape)
                tensor = self._take(source, shape)
                rows, columns = self.naming.order(source, shape)
                packed[module.weight] = self._pack(source, tensor, rows), columns
            weights, columns = packed[module.weight]
            replacements[module] = layer = packed_like(module, weights)
            if isinstance(layer, Linear):
                layer.columns = columns
        replacements |= {module: self._experts(name, module) for name, module in experts.items()}
        replace(self.model, replacements)
        self._slow_rotations()
        if self.unused:
            names = ", ".join(repr(tensor.name) for tensor in self.unused.values())
            raise ModelFileError(f"the model has no place for its tensor {names:.300}, so it would run wrongly")

    def _source(self, target: str) -> str:
        if (name := self.sources.get(self.places[target])) is None:
            raise ModelFileError(f"it has no tensor for the model's {target}")
        return name

    def _take(self, name: str, shape: tuple[int, ...]) -> Stored:
        """Axes of length 1 do not count: a GGUF file drops some."""
        if (tensor := self.unused.pop(name, None)) is None:
            raise ModelFileError(f"it lacks the tensor {name!r}")
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1] or (
            len(shape) == len(tensor.shape) and shape != tensor.shape
        ):
            raise ModelFileError(f"its tensor {name!r} has shape {tensor.shape}, and its settings imply {shape}")
        if tensor.format not in FORMATS:
            raise ModelFileError(f"its tensor {name!r} is {tensor.format}, and not one of {', '.join(FORMATS)}")
        return tensor

    def _floats(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        tensor = self._take(name, shape)
        parts = (read(part).reshape(-1, part.shape[-1]) for part in tensor.parts)
        floats = np.stack([Matrix(part, tensor.format).dequantize() for part in parts])
        return floats.reshape(tensor.shape)

    def _fill_floats(self, places: dict[str, Tensor]) -> None:
        values: dict[Tensor, Tensor] = {}
        for target, place in places.items():
            if place not in values and (place.is_meta or place in self.sources):
                name = self._source(target)
                floats = self.naming.floats(name, self._floats(name, tuple(place.shape)))
                values[place] = floats.reshape(place.shape).to(place.dtype)
        state = {target: values[place] for target, place in places.items() if place in values}
        self.model.load_state_dict(state, strict=False, assign=True)

    def _pack(self, name: str, tensor: Stored, rows: NDArray[Any] | None = None, stacked: bool = False) -> Weights:
        scale = f"{name.removesuffix('.weight')}.scale"
        scales = self._floats(scale, (len(tensor.parts),)).ravel().tolist() if scale in self.unused else None
        raw = read(np.asarray(tensor.parts) if stacked else tensor.parts[0])
        matrix = Matrix(raw if rows is None else raw[rows], tensor.format, self.layout)
        return Weights(matrix, scales)

    def _experts(self, name: str, module: Any) -> Experts:
        block, (count, size, hidden) = next(filter(str.isdecimal, name.split("."))), module.down_proj.shape
        shapes = {"gate": (count, hidden, size), "up": (count, hidden, size), "down": (count, size, hidden)}
        sources = {f"blk.{block}.ffn_{part}_exps.weight": shape for part, shape in shapes.items()}
        return Experts(*(self._pack(name, self._take(name, shape), stacked=True) for name, shape in sources.items()))

    def _slow_rotations(self) -> None:
        """A GGUF file has Llama 3's scaling as a divisor for each frequency, which no config can say."""
        buffers = [buffer for name, buffer in self.model.named_buffers() if name.endswith("inv_freq")]
        if buffers and "rope_freqs.weight" in self.unused:
            divisors = torch.from_numpy(self._floats("rope_freqs.weight", tuple(buffers[0].shape)))
            for buffer in buffers:
                buffer /= divisors
