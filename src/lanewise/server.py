"""Models behind HTTP, as an ASGI app."""

from lanewise.integrations.server import create_app

__all__ = ["create_app"]
