"""A checkpoint's tree in a message's metadata: as it is, or as ["deflated", JSON].

Metadata is short, and has no form for long lists or very large integers. A state dict's
`_metadata` names every module, and would fill it.
"""

import json
import zlib
from typing import Any

import gradwire as gw

# 64 times the room in metadata, which is more than the names of modules deflate by.
_MAX_JSON_BYTES = 4 << 20


def pack(tree: Any, prefer_deflated: bool) -> Any:
    """A form of the tree that metadata can hold, or None."""
    text = json.dumps(tree, separators=(",", ":"), default=lambda data: {"hex": data.hex()})
    deflated = [["deflated", zlib.compress(text.encode())]] if len(text) <= _MAX_JSON_BYTES else []
    for form in [*deflated, tree] if prefer_deflated else [tree, *deflated]:
        try:
            gw.encode({}, metadata={"torch": form})
        except gw.InputError:
            continue
        return form
    return None


def unpack(form: Any) -> Any:
    """The form comes from a message, so it may be anything: then this raises ValueError."""
    match form:
        case ["deflated", bytes(data)]:
            try:
                text = zlib.decompressobj().decompress(data, _MAX_JSON_BYTES)
                return json.loads(text, object_hook=lambda data: bytes.fromhex(data["hex"]))
            except (zlib.error, ValueError, KeyError, TypeError, RecursionError):
                raise ValueError("it is malformed") from None
    return form
