"""What every value block provides. One class serves both ways, so an encoder can see what a
decoder will get without parsing its own output."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import numpy as np

from ...tensors.dtypes import Array, Buffer, DType
from ..coders.stored import Symbols
from ..wire.fields import Cursor, Fields
from ..wire.limits import MAX_ENTRIES
from ..wire.refusals import refuse


class Block:
    """The values of one segment. Other modules ask what a block can do, and never what it is."""

    __slots__ = ("count",)
    id: ClassVar[int]
    name: ClassVar[str]
    # Whether it has `elements`, bit for bit, as `replace` and `offset` layers need. The first of
    # its parsed fields is then the id of their dtype.
    is_exact: ClassVar[bool] = False
    # Whether it is a product of factors: dense, and as small for any number of values.
    is_factored: ClassVar[bool] = False
    count: int
    # Of an exact block's elements, and of a factored block's factors.
    dtype: DType | None = None
    rank: int | None = None

    @classmethod
    def parse(cls, cursor: Cursor, count: int, real_size: int) -> Fields:
        """`real_size` is the bytes of a value in the working type."""
        raise NotImplementedError

    @classmethod
    def load(
        cls, fields: Iterator[int], body: memoryview, count: int, working: np.dtype[Any]
    ) -> Self:
        raise NotImplementedError

    def write(self, coder: str) -> list[Buffer]:
        raise NotImplementedError

    def streams(self) -> Iterable[Symbols]:
        raise NotImplementedError

    def expand(self, sum: Array, add: bool) -> None:
        """Applies the values as an `add` layer. Without `add`, `sum` counts as zeros."""
        raise NotImplementedError

    def expand_in_threads(self, sum: Array, add: bool, threads: int) -> None:
        """The same, for a block that is its whole layer, so that nothing else keeps them busy."""
        self.expand(sum, add)

    def elements(self, out: Array | None = None) -> Array:
        """Written into `out` if there is one; otherwise perhaps a view of the message."""
        raise NotImplementedError

    def negated(self) -> "Block | None":
        """The block of the opposite values, if that costs nothing."""
        return None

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
