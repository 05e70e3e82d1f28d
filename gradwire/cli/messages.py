"""A message in a file, and the limits under which the command line reads it."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gradwire as gw

from .failures import Failure
from .files import File, length_of, mapped
from .formats.checkpoint import Checkpoint
from .formats.sniffing import FOREIGN, MAGIC, sniff

NO_LIMITS = gw.Limits(**{field.name: 1 << 64 for field in dataclasses.fields(gw.Limits)})

# A large file may decode to more than the library's default: 64 times is float32 at half a bit.
_GROWTH = 64


def limits_for(file: File, lifted: bool) -> gw.Limits:
    if lifted:
        return NO_LIMITS
    return gw.Limits(max_bytes=max(gw.Limits().max_bytes, _GROWTH * length_of(file)))


@contextmanager
def one_message(file: File) -> Iterator[None]:
    """Another format, or a series of messages, is a slip and should not be called damage."""
    kind = sniff(file)
    if kind in ("safetensors", "npy", "npz", "torch"):
        raise Failure(f"this is a {kind} file, not a message: `gradwire encode` makes one")
    if kind in FOREIGN:
        raise Failure(FOREIGN[kind])
    try:
        yield
    except gw.CorruptError as error:
        if has_more_messages(mapped(file), error):
            why = f"another message starts at byte {error.offset}, and the command reads only one"
            raise Failure(f"{why}: read a series with gradwire.Reader") from None
        raise


def has_more_messages(data: Any, error: gw.DecodeError) -> bool:
    at = error.offset or 0
    return error.refusal == "trailing" and bool(data[at : at + len(MAGIC)] == MAGIC)


def base_for(file: File, base: Checkpoint | None) -> Any:
    """What the library takes as `base=` for the message in `file`, which is left at its start."""
    if base is None:
        return None
    try:
        structure = gw.Reader(file).structure
    except gw.DecodeError:  # Whatever reads the message next refuses it, or salvages it.
        structure = base.structure
    file.seek(0)
    return base.as_base_of(structure)


def metadata_of(info: gw.MessageInfo | gw.Salvaged) -> dict[str, Any] | None:
    """None if it cannot be parsed, which does not make the message invalid."""
    try:
        return info.metadata
    except gw.CorruptError:
        return None
