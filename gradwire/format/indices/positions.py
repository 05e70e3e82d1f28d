"""What every sparse index encoding provides."""

from typing import ClassVar

from ...tensors.dtypes import Array, Buffer
from ..coders.stored import Stored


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

    def array(self) -> Array:
        """As int64. Decoded afresh each time, so that a parsed message stays small."""
        return self._decode() if self.known is None else self.known

    def _decode(self) -> Array:
        raise NotImplementedError

    def write(self, coder: str) -> list[Buffer]:
        raise NotImplementedError
