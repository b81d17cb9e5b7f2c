"""Named 64-bit words: a kernel's arguments, and the structures that it reads. Both sides go by one declaration."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from inspect import get_annotations
from typing import Annotated, Any, ClassVar, Self, dataclass_transform

from lanewise.compiler.memory import Pointer
from lanewise.compiler.types import F32, I64
from lanewise.compiler.values import Index, Value

WORD = 8
Float = Annotated[Value, F32]  # a float32, in the low half of its word


def load_word(word: Pointer, kind: object) -> Value | Pointer:
    """`kind` is `Pointer`, `Float`, or `Value` for an int64."""
    return word.load_pointer() if kind is Pointer else word.load(F32 if kind is Float else I64)


def in_declared_order(owner: str, kinds: Mapping[str, object], given: Mapping[str, Any]) -> list[Any]:
    """What Python gives for each word. A slip here would be a wild write, so names and kinds are checked."""
    if given.keys() != kinds.keys():
        raise TypeError(f"{owner} takes {', '.join(kinds)}, and was given {', '.join(given)}")
    for name, kind in kinds.items():
        if kind is not Float and isinstance(given[name], float):
            raise TypeError(f"{name} of {owner} is an integer or an address, and was given a float")
    return [float(given[name]) if kind is Float else given[name] for name, kind in kinds.items()]


@dataclass_transform(frozen_default=True)
class Struct:
    """Words in memory. A subclass declares each as a `Pointer`, a `Value` or a `Float`."""

    kinds: ClassVar[dict[str, object]]
    size: ClassVar[int]

    def __init_subclass__(cls) -> None:
        cls.kinds = get_annotations(cls)
        cls.size = WORD * len(cls.kinds)
        dataclass(frozen=True, eq=False)(cls)

    @classmethod
    def words(cls, **given: Any) -> list[Any]:
        """For Python to lay one out."""
        return in_declared_order(cls.__name__, cls.kinds, given)

    @classmethod
    def layout(cls, *names: str) -> struct.Struct:
        """For Python's hot paths, which give or take the fields by position. `names` must be those declared."""
        assert names == tuple(cls.kinds), f"{cls.__name__} has {', '.join(cls.kinds)}"
        return struct.Struct("".join("f4x" if kind is Float else "q" for kind in cls.kinds.values()))

    @classmethod
    def load(cls, array: Pointer, index: Index = 0) -> Self:
        """In a kernel. A field that is not used costs nothing."""
        start = array + index * cls.size
        return cls(*(load_word(start + WORD * place, kind) for place, kind in enumerate(cls.kinds.values())))

    def store(self, array: Pointer, index: Index = 0) -> None:
        start = array + index * self.size
        for place, field in enumerate(self.fields):
            (start + WORD * place).store(field)

    @property
    def fields(self) -> list[Value | Pointer]:
        return [getattr(self, name) for name in self.kinds]
