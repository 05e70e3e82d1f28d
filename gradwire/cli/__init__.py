"""The `gradwire` command. It uses only the library's public names."""

from .program import main

__all__ = ["main"]
