"""The `seeded` encoding: both sides draw the positions from eight bytes."""

from collections.abc import Iterator
from typing import Self

from ..._kernels import native
from ...tensors.dtypes import Array, Buffer
from ..wire.fields import Cursor, Fields
from ..wire.limits import MAX_SPAN
from .bitmap import check_span, empty_bitmap, set_bits
from .positions import Positions


class Seeded(Positions):
    __slots__ = ("seed",)
    id, name, max_span = 5, "seeded", MAX_SPAN

    def __init__(self, start: int, span: int, count: int, seed: int, draw: bool = False) -> None:
        """With `draw`, the positions are drawn now and kept."""
        super().__init__(start, span, count)
        self.seed = seed
        self.known = self._decode() if draw else None

    @classmethod
    def parse(cls, cursor: Cursor, span: int, count: int) -> Fields:
        check_span(span)
        return (cursor.u64("seed"),)

    @classmethod
    def load(
        cls, fields: Iterator[int], body: memoryview, start: int, span: int, count: int
    ) -> Self:
        return cls(start, span, count, next(fields))

    def _decode(self) -> Array:
        bitmap = empty_bitmap(self.span)
        native.seeded_draw(self.seed, self.span, self.count, bitmap)
        return set_bits(bitmap, self.start, self.span, self.count)

    def write(self, coder: str) -> list[Buffer]:
        return [self.seed.to_bytes(8, "little")]
