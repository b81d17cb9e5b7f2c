"""The model that is being quantised, and the files that it could become."""

from collections.abc import Mapping
from math import prod
from pathlib import Path

from lanewise.conversion import Converted, header
from lanewise.conversion.converted import typed
from lanewise.engine.loading.checkpoint import gguf_checkpoint
from lanewise.engine.loading.filling import PLAIN_FLOATS
from lanewise.files.mapping import mapped_file_of
from lanewise.formats import FORMATS
from lanewise.quantizer.machine import Machine
from lanewise.quantizer.recipes import Recipe, formats_by_recipe, is_quantizable, nearest_file_type
from lanewise.quantizer.rounding.matrices import bits_of
from lanewise.quantizer.walk import Walk

_QUANTIZATION_VERSION = 2

type Formats = Mapping[str, str]  # of the tensors that change, by their names in the file


class Source:
    def __init__(self, name: str, model: Converted, machine: Machine) -> None:
        self.name, self.tensors, self.machine = name, model.tensors, machine
        self._metadata = {key: value for key, value in model.metadata.items() if key != "general.alignment"}
        self.values = model.values
        self.shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        self.weights = sum(map(prod, self.shapes.values()))
        self.checkpoint = gguf_checkpoint(name, self.values, self.tensors)
        self.walk = Walk(self.checkpoint, machine)
        self.matrices = {
            name: tensor
            for name, tensor in self.tensors.items()
            if is_quantizable(name, tensor.shape) and tensor.format in FORMATS and name not in self.walk.of_pooling
        }

    @property
    def files(self) -> list[Path]:
        """Those that have its tensors."""
        files = (mapped_file_of(tensor.origin) for tensor in self.tensors.values())
        return sorted({file.path for file in files if file})

    def formats_by(self, recipe: Recipe) -> Formats:
        """What is quantised already gains nothing by being quantised to more bits."""
        wanted, formats = formats_by_recipe(recipe, self.values, self.shapes), {}
        for name, tensor in self.matrices.items():
            is_requantized = tensor.format not in PLAIN_FLOATS and recipe.name not in PLAIN_FLOATS
            if wanted[name] != tensor.format and not (
                is_requantized and bits_of(wanted[name]) >= bits_of(tensor.format)
            ):
                formats[name] = wanted[name]
        return formats

    def of_matrices(self, formats: Formats) -> dict[str, str]:
        return {name: formats.get(name, tensor.format) for name, tensor in self.matrices.items()}

    def header(self, formats: Formats, recipe: Recipe | None = None) -> tuple[bytes, dict[str, int], int]:
        """The start of the file, each tensor's offset, and the file's size."""
        file_type = self._file_type(formats, recipe)
        added = typed({"general.file_type": file_type, "general.quantization_version": _QUANTIZATION_VERSION})
        entries = {name: (formats.get(name, tensor.format), tensor.shape) for name, tensor in self.tensors.items()}
        return header(self._metadata | added, entries)

    def size_with(self, formats: Formats) -> int:
        return self.header(formats)[2]

    def _file_type(self, formats: Formats, recipe: Recipe | None) -> int:
        """A recipe's, unless most of the matrices are kept as they were."""
        changed = sum(prod(self.shapes[name]) for name in formats)
        if recipe and 2 * changed > sum(prod(tensor.shape) for tensor in self.matrices.values()):
            return recipe.file_type
        return nearest_file_type(self.of_matrices(formats), self.shapes)
