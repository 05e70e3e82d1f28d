"""A stream as it lies in a message: its layout is checked, and its symbols are not yet decoded."""

from typing import Any, TypeAlias

import numpy as np

from ...tensors.dtypes import U8, U16, U32, U64, Array

# The narrowest array type for symbols of each width.
SYMBOL_TYPES: tuple[np.dtype[Any], ...] = (U8,) * 9 + (U16,) * 8 + (U32,) * 16 + (U64,) * 32

# A kernel that writes a bit string stores eight bytes at a time.
SPARE = 16


class Stored:
    """The base of each coder's stream: `count` symbols of `width` bits, coded in `payload`."""

    __slots__ = ("count", "payload", "width")
    coder = ""
    count: int
    width: int
    payload: memoryview

    def symbols(self) -> Array:
        """In the narrowest type that holds the width. The array may be a view of the message."""
        raise NotImplementedError


# Value blocks hold arrays on their way into a message, and stored streams on their way out.
Symbols: TypeAlias = Array | Stored


def symbols_of(stream: Symbols) -> Array:
    return stream.symbols() if isinstance(stream, Stored) else stream
