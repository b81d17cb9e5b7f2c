"""Failures inside `tokenizers`, which runs whatever a file describes, and inside llguidance."""

from lanewise.files.errors import ModelFileError


class BlameFile:
    """Makes them `ModelFileError`. They are bare `Exception`s, or panics, which are not even that."""

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if type(error) is Exception or isinstance(error, UnicodeError) or type(error).__name__ == "PanicException":
            raise ModelFileError(f"{self._problem}: {error!s:.200}") from None


class SchemaError(ValueError):
    """A JSON schema is wrong, or cannot be followed."""
