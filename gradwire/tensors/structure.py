"""One tensor, a list or a mapping: how a message's tensors are held, and what names them."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import InputError, quoted

# The numbers are the format's.
SINGLE, LIST, MAPPING = range(3)
STRUCTURES = ("tensor", "list", "mapping")

# A tensor's name in a mapping, or else its number.
Key = str | int

# Far beyond any real name, and small enough that a header always fits its record.
_MAX_NAME_BYTES = 1 << 16


def unpack(tensors: Any) -> tuple[int, Iterable[tuple[Key, Any]]]:
    """The structure, and each tensor with its key."""
    if isinstance(tensors, Mapping):
        return MAPPING, tensors.items()
    if isinstance(tensors, list | tuple):
        return LIST, list(enumerate(tensors))
    return SINGLE, [(0, tensors)]


def pack(structure: int, tensors: dict[Key, Any]) -> Any:
    if structure == MAPPING:
        return tensors
    return list(tensors.values()) if structure == LIST else tensors[0]


def name_bytes(name: object) -> bytes:
    if not isinstance(name, str):
        raise InputError(f"a tensor's name must be text, not {quoted(name)}")
    try:
        encoded = name.encode()
    except UnicodeEncodeError:
        raise InputError(f"the name {quoted(name)} is not valid Unicode") from None
    if len(encoded) > _MAX_NAME_BYTES:
        raise InputError(f"the name {quoted(name)} is longer than {_MAX_NAME_BYTES} bytes")
    return encoded
