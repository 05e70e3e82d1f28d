"""A message in a file, and the limits under which the command line reads it."""

import dataclasses
from typing import Any

import gradwire as gw

from .failures import Failure
from .files import File, length_of
from .formats.sniffing import sniff

NO_LIMITS = gw.Limits(**{field.name: 1 << 64 for field in dataclasses.fields(gw.Limits)})

# A large file may decode to more than the library's default: 64 times is float32 at half a bit.
_GROWTH = 64


def limits_for(file: File, lifted: bool) -> gw.Limits:
    if lifted:
        return NO_LIMITS
    return gw.Limits(max_bytes=max(gw.Limits().max_bytes, _GROWTH * length_of(file)))


def refuse_other_formats(file: File) -> None:
    """A checkpoint given in place of a message is a slip, and should not be called damage."""
    kind = sniff(file)
    if kind in ("safetensors", "npy", "npz", "torch"):
        raise Failure(f"this is a {kind} file, not a message: `gradwire encode` makes one")


def metadata_of(info: gw.MessageInfo | gw.Salvaged) -> dict[str, Any] | None:
    """None if it cannot be parsed, which does not make the message invalid."""
    try:
        return info.metadata
    except gw.CorruptError:
        return None
