"""The metadata record: one MessagePack map, which only those who ask for it ever parse."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...errors import CorruptError, InputError
from .limits import DEFAULT_LIMITS

# msgpack allocates a container at its declared length, at every level of nesting.
_MAX_ITEMS = 4096


def _plain(value: object) -> object:
    if isinstance(value, np.generic) and not isinstance(value.item(), np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__} that MessagePack has no form for")


def pack_metadata(metadata: Mapping[str, Any]) -> bytes:
    import msgpack

    if not isinstance(metadata, Mapping):
        raise InputError(f"metadata must be a mapping, not {type(metadata).__name__}")
    try:
        body: bytes = msgpack.packb(metadata, default=_plain)
        unpack_metadata(body)
    except (TypeError, ValueError, OverflowError, CorruptError) as error:
        raise InputError(f"the metadata cannot be sent: {error}") from None
    if len(body) > DEFAULT_LIMITS.max_metadata_bytes:
        most = DEFAULT_LIMITS.max_metadata_bytes
        raise InputError(f"the metadata takes {len(body)} bytes, and at most {most} fit")
    return body


def unpack_metadata(body: bytes | None) -> dict[str, Any]:
    if body is None:
        return {}
    import msgpack

    try:
        found = msgpack.unpackb(body, max_array_len=_MAX_ITEMS, max_map_len=_MAX_ITEMS)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException):
        found = None
    if not isinstance(found, dict):
        raise CorruptError(
            f"the metadata is not a MessagePack map with text keys and at most {_MAX_ITEMS} "
            "items in each container"
        )
    return found
