"""Any model as a GGUF file is to have it."""

from lanewise.conversion.converted import Converted
from lanewise.conversion.layout import header
from lanewise.conversion.sources import convert

__all__ = ["Converted", "convert", "header"]
