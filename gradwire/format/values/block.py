"""What every value block provides. One class serves both ways, so an encoder can see what a
decoder will get without parsing its own output."""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np

from ...tensors.dtypes import Array, Buffer
from ..coders.stored import Symbols
from ..wire.fields import Cursor
from ..wire.limits import MAX_ENTRIES
from ..wire.refusals import refuse


class Block:
    __slots__ = ("count",)
    id: ClassVar[int]
    name: ClassVar[str]
    count: int

    @classmethod
    def read(cls, cursor: Cursor, count: int, working: np.dtype[Any]) -> Self:
        raise NotImplementedError

    def write(self, coder: str) -> list[Buffer]:
        raise NotImplementedError

    def streams(self) -> Iterable[Symbols]:
        raise NotImplementedError

    def expand(self, sum: Array, add: bool) -> None:
        """Applies the values as an `add` layer. Without `add`, `sum` counts as zeros."""
        raise NotImplementedError

    def values(self, working: np.dtype[Any]) -> Array:
        out = np.empty(self.count, working)
        self.expand(out, False)
        return out

    def check(self, working: np.dtype[Any]) -> None:
        """Refuses whatever `expand` would, in bounded memory."""
        self.values(working)

    def scale_by(self, factor: float) -> None:
        """Multiplies every value, for the blocks whose methods can overshoot."""
        raise NotImplementedError


def read_group(cursor: Cursor, count: int) -> int:
    group = cursor.varint("group")
    if group > MAX_ENTRIES:
        raise refuse("group", f"a group of {group} values is beyond the format's {MAX_ENTRIES}")
    return group or count


def saturated(values: Array, working: np.dtype[Any]) -> Array:
    """float64 parameters in the working type, without overflow."""
    largest = np.finfo(working).max
    return np.asarray(np.clip(values, -largest, largest).astype(working))
