"""The bodies of requests. A field is honoured, or known to leave the answer as it is, or else refused by name."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lanewise.integrations.server import limits

type Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
type Stops = Annotated[list[Stop], Field(max_length=limits.STOPS)]


class Body(BaseModel):
    """Or an object in one. A null is as if the field were not there."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    harmless: ClassVar[frozenset[str]] = frozenset()  # the fields that cannot change the answer

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None and name not in cls.harmless}


def given(**options: Any) -> dict[str, Any]:
    """Those that are not None."""
    return {name: value for name, value in options.items() if value is not None}
