"""The bodies of requests. A field is honoured, or known to leave the answer as it is, or else refused by name."""

import re
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, FailFast, Field, model_validator

from lanewise.integrations.server import limits

_MOST_FIELDS = 256
_ESCAPES = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)

type Many[T] = Annotated[list[T], FailFast()]  # or a long list of mistakes would take seconds and gigabytes
type Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
type Stops = Annotated[Many[Stop], Field(max_length=limits.STOPS)]


class Body(BaseModel):
    """Or an object in one. A null is as if the field were not there."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    harmless: ClassVar[frozenset[str]] = frozenset()  # the fields that cannot change the answer

    @classmethod
    def parse(cls, content: bytes | bytearray) -> Self:
        """Half a surrogate pair becomes U+FFFD. JavaScript sends one where it has cut a string, in every later turn."""
        return cls.model_validate_json(_ESCAPES.sub(lambda found: rb"\ufffd" if found[1] else found[0], content))

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"it has more than {_MOST_FIELDS} fields")
        return {name: value for name, value in given.items() if value is not None and name not in cls.harmless}


def given(**options: Any) -> dict[str, Any]:
    """Those that are not None."""
    return {name: value for name, value in options.items() if value is not None}
