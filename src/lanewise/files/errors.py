"""The error for a bad file."""


class ModelFileError(ValueError):
    """A model file is damaged, is not what it claims to be, or holds something that lanewise cannot use."""
