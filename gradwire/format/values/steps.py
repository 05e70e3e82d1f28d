"""The `steps` block: how far each element of an `exponent` segment moves, class by class."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from ..coders.runs import Run, parse_run
from ..coders.stored import Stored
from ..wire.fields import Cursor, Fields
from .block import Block


class StepsBlock(Block):
    """`planes` has a stream for each byte of an element, for one class after another."""

    __slots__ = ("planes",)
    id, name = 5, "steps"
    planes: Run

    @staticmethod
    def parse_classes(cursor: Cursor, counts: Sequence[int], element_size: int) -> Fields:
        return parse_run(cursor, [count for count in counts for _ in range(element_size)], 8)

    @classmethod
    def load(
        cls, fields: Iterator[int], body: memoryview, count: int, working: np.dtype[Any]
    ) -> Self:
        self = cls()
        self.count = count
        self.planes = Run(fields, body)
        return self

    def streams(self) -> list[Stored]:
        return self.planes.streams()
