"""What every sparse index encoding provides."""

from collections.abc import Iterator
from typing import ClassVar, Self

from ...tensors.dtypes import Array, Buffer
from ..coders.stored import Stored
from ..wire.fields import Cursor, Fields


class Positions:
    """`count` ascending positions from `start` to below `start + span`."""

    __slots__ = ("count", "known", "span", "start", "stream")
    id: ClassVar[int]
    name: ClassVar[str]
    # The widest range that one segment can cover.
    max_span: ClassVar[int] = 1 << 63

    def __init__(
        self,
        start: int,
        span: int,
        count: int,
        known: Array | None = None,
        stream: Stored | None = None,
    ) -> None:
        self.start, self.span, self.count = start, span, count
        self.known, self.stream = known, stream

    @classmethod
    def parse(cls, cursor: Cursor, span: int, count: int) -> Fields:
        raise NotImplementedError

    @classmethod
    def load(
        cls, fields: Iterator[int], body: memoryview, start: int, span: int, count: int
    ) -> Self:
        raise NotImplementedError

    def array(self) -> Array:
        """As int64. Decoded afresh each time, so that a parsed message stays small."""
        return self._decode() if self.known is None else self.known

    def streams(self) -> list[Stored]:
        return [self.stream] if self.stream else []

    def _decode(self) -> Array:
        raise NotImplementedError

    def write(self, coder: str) -> list[Buffer]:
        raise NotImplementedError
