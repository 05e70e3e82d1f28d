"""One tensor, a list or a mapping: how a message's tensors are held, and what names them.

Anything more deeply nested is a mapping of paths, with a tree.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, quoted
from .nested.containers import children_of, holds_its_values, is_converted, is_tensor
from .nested.flatten import split
from .nested.tree import Tree

# The numbers are the format's.
SINGLE, LIST, MAPPING = range(3)
STRUCTURES = ("tensor", "list", "mapping")

# A tensor's name in a mapping, or else its number.
Key = str | int

# Far beyond any real name, and small enough that a header always fits its record.
_MAX_NAME_BYTES = 1 << 16


class Unpacked(NamedTuple):
    """`items` has each tensor with its key."""

    structure: int
    items: Iterable[tuple[Key, Any]]
    tree: Tree | None = None


def unpack(tensors: Any, tree: Tree | None = None) -> Unpacked:
    """A `tree` that is given must be that of these tensors, which are then flat."""
    if type(tensors) is Unpacked:
        return tensors
    if tree is None and type(tensors) is not np.ndarray and is_nested(tensors):
        tensors, tree = split(tensors, meta_is_plain=False)
    if isinstance(tensors, Mapping):
        return Unpacked(MAPPING, tensors.items(), tree)
    if isinstance(tensors, list | tuple):
        return Unpacked(LIST, list(enumerate(tensors)), tree)
    return Unpacked(SINGLE, [(0, tensors)], tree)


def is_nested(tensors: Any) -> bool:
    """Whether `encode` would give it a tree. What is neither a tensor nor a container is not."""
    if isinstance(tensors, Mapping):
        if not holds_its_values(tensors):
            return False
        if not all(issubclass(kind, str) for kind in set(map(type, tensors))):
            return True
        values = tensors.values()
    elif isinstance(tensors, list | tuple):
        values = tensors  # type: ignore[assignment]
    else:
        return is_converted(tensors) or children_of(tensors) is not None
    if set(map(type, values)) <= {np.ndarray}:
        return False
    return not all(map(is_tensor, values)) or any(map(is_converted, values))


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
