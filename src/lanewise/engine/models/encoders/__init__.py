"""The families that read a whole text at once, to embed or to rank it."""

from lanewise.engine.models.architecture import Architecture

ENCODERS: tuple[Architecture, ...] = ()
