"""The `steps` block: how far each element of an `exponent` segment moves, class by class."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from ..coders.stored import Stored
from ..coders.streams import load_stream, parse_stream
from ..wire.fields import Cursor, Fields
from .block import Block


class StepsBlock(Block):
    """`planes` has a stream for each byte of an element, for one class after another."""

    __slots__ = ("planes",)
    id, name = 5, "steps"
    planes: list[Stored]

    @staticmethod
    def parse_classes(cursor: Cursor, counts: Sequence[int], element_size: int) -> Fields:
        lengths = [count for count in counts if count for _ in range(element_size)]
        fields: Fields = (len(lengths),)
        for length in lengths:
            fields += (length,) + parse_stream(cursor, length, 8)
        return fields

    @classmethod
    def load(
        cls, fields: Iterator[int], body: memoryview, count: int, working: np.dtype[Any]
    ) -> Self:
        self = cls()
        self.count = count
        self.planes = [load_stream(fields, body, next(fields)) for _ in range(next(fields))]
        return self

    def streams(self) -> list[Stored]:
        return self.planes
