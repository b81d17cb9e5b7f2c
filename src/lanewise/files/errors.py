"""The error for a bad file."""


class ModelFileError(ValueError):
    """A model file is damaged, is not what it claims to be, or holds something that lanewise cannot use."""


def refuse_placeholder(start: bytes) -> None:
    """Raises if a file's first bytes are those of something that gets saved in place of a model."""
    if b"git-lfs" in start:
        raise ModelFileError("it is a Git LFS pointer, not the model: run `git lfs pull` to fetch the real file")
    if b"<html" in start.lower() or b"<!doctype html" in start.lower():
        raise ModelFileError(
            "it is an HTML page, not the model: download it again from the file's direct link "
            "(on Hugging Face, /resolve/ in place of /blob/), signed in if the model needs that"
        )
