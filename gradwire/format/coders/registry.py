"""Byte coders by name: the two that have ids, and plug-ins."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Protocol

from ...errors import CodecError
from .standard import Deflate, Zstd

ENTRY_POINT_GROUP = "gradwire.coders"
NAME = re.compile(r"[a-z0-9_.-]{1,64}")
DEFINED_IN_FULL = ("none", "rice", "rans")


class Coder(Protocol):
    """Bytes to bytes. Both methods may be called from several threads at once."""

    @property
    def name(self) -> str: ...

    def compress(self, data: bytes) -> bytes: ...

    def decompress(self, data: bytes, size: int) -> bytes:
        """Must give `size` bytes, and never build many more. Any exception means corrupt data."""


_coders: dict[str, Coder] = {Zstd.name: Zstd(), Deflate.name: Deflate()}
_RESERVED = ("auto", *DEFINED_IN_FULL, *_coders)


def register_coder(coder: Coder) -> None:
    """Makes `coder(NAME)` a codec stage, and messages that name it readable."""
    coder = coder() if isinstance(coder, type) else coder
    name = getattr(coder, "name", None)
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise CodecError(f"a coder's name is 1 to 64 of a-z, 0-9, '_', '.' and '-', not {name!r}")
    if name in _RESERVED:
        raise CodecError(f"the coder name {name!r} is taken by the format")
    if not all(callable(getattr(coder, method, None)) for method in ("compress", "decompress")):
        raise CodecError("a coder needs compress(data) and decompress(data, size)")
    _coders[name] = coder


def _installed() -> dict[str, object]:
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


_search: ContextVar[Callable[[], dict[str, object]] | None] = ContextVar("search", default=None)


@contextmanager
def searching_once() -> Iterator[None]:
    """For a reader that goes on after a missing coder: a search reads every installed package."""
    token = _search.set(cache(_installed))
    try:
        yield
    finally:
        _search.reset(token)


def coder_names() -> list[str]:
    return [*DEFINED_IN_FULL, *sorted({*_coders, *_installed()})]


def find_coder(name: str) -> Coder | None:
    """A registered coder, or else the installed one whose entry point has that name."""
    if name not in _coders and (point := (_search.get() or _installed)().get(name)):
        try:
            register_coder(point.load())  # type: ignore[attr-defined]
        except Exception as error:
            raise CodecError(f"the installed coder {name!r} failed to load: {error!r}") from error
    return _coders.get(name)
