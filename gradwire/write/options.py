"""Checking the arguments that every way of writing a message takes, and choosing its version."""

import os
from collections.abc import Iterable
from contextlib import suppress
from numbers import Integral
from typing import Any

from ..errors import InputError
from ..format.wire.records import version_to_write
from ..tensors.frameworks import dtype_of
from ..tensors.structure import Key
from .ties import is_lazy


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def checked_seed(seed: int | None) -> int:
    if seed is None:
        return int.from_bytes(os.urandom(8), "little") >> 1
    if not _is_integer(seed):
        raise InputError(f"seed must be an integer or None, not {seed!r}")
    return int(seed)


def keeps_nonfinite(nonfinite: str) -> bool:
    if nonfinite not in ("raise", "keep"):
        raise InputError(f"nonfinite must be 'raise' or 'keep', not {nonfinite!r}")
    return nonfinite == "keep"


def version_for(asked: int | None, items: Iterable[tuple[Key, Any]], names_state: bool) -> int:
    """Unasked, it is the first version that can hold the input, as far as that can be seen now."""
    if asked is not None and not (_is_integer(asked) and asked >= 1):
        raise InputError(f"version must be a format version, from 1 up, not {asked!r}")
    version = version_to_write(asked)
    if names_state and asked == 1:
        raise needs_version_2("follows=")
    if names_state:
        return max(version, 2)
    if asked is None and not is_lazy(items):
        for tensor in {getattr(tensor, "dtype", None): tensor for _, tensor in items}.values():
            # What is no tensor is refused later, under its name.
            with suppress(InputError, AttributeError):
                version = max(version, dtype_of(tensor).version)
    return version


def needs_version_2(what: str) -> InputError:
    error = InputError(f"{what} is not part of format 1")
    return error.advise("version", "pass version=2, if every receiver reads format 2")
