"""A format for each tensor, from one of llama-quantize's type names."""

from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import Any

from lanewise.formats import FORMATS
from lanewise.quantizer.recipes.places import Place, Role, find_places, is_quantizable
from lanewise.quantizer.recipes.table import ALIASES, RECIPES, Recipe

__all__ = ["Recipe", "find_recipe", "fitting_format", "formats_by_recipe", "is_quantizable", "nearest_file_type"]

_BY_NAME = {recipe.name: recipe for recipe in RECIPES}
_BY_NAME |= {alias: _BY_NAME[name] for alias, name in ALIASES.items()}
_FILE_TYPES = {name: recipe.file_type for name, recipe in _BY_NAME.items()} | {"MXFP4": 38, "NVFP4": 39, "F8_E4M3": 42}
_WITH_SMALL_BLOCKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


def find_recipe(name: str) -> Recipe:
    """The name may be in any case."""
    if name.upper() not in _BY_NAME:
        raise ValueError(f"there is no type {name!r:.40}: the types are {', '.join(_BY_NAME)}")
    return _BY_NAME[name.upper()]


def formats_by_recipe(
    recipe: Recipe, metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, str]:
    """Given every tensor of a file, the format of each that may be quantised."""
    places = find_places(metadata, shapes)
    return {place.name: _format_at(place, recipe, cols=shapes[place.name][-1]) for place in places}


def _format_at(place: Place, recipe: Recipe, cols: int) -> str:
    format = recipe.format_at(place)
    if place.role is Role.HEAD and not _fits(format, cols):
        format = "Q8_0"
    return fitting_format(format, cols)


def fitting_format(format: str, cols: int) -> str:
    """The format itself if rows of this length are whole blocks of it, and otherwise llama.cpp's stand-in."""
    if _fits(format, cols):
        return format
    stand_in = "IQ4_NL" if format.startswith("IQ") else _WITH_SMALL_BLOCKS.get(format, "Q4_0")
    return stand_in if _fits(stand_in, cols) else "F16"


def _fits(format: str, cols: int) -> bool:
    return cols % FORMATS[format].block == 0


def nearest_file_type(formats: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The `general.file_type` for a mixture that follows no recipe: that of the format with the most weights."""
    weights = Counter[str]()
    for name, format in formats.items():
        weights[format] += prod(shapes[name])
    return _FILE_TYPES[max(weights, key=weights.__getitem__, default="F32")]
