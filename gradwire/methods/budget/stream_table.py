"""`StreamTable`: where a kernel describes the streams that it makes. See stream_table.h."""

import numpy as np

from ...format.coders.rans import Contexts
from ...format.coders.streams import BatchContexts
from ...tensors.dtypes import I64, U8, Array


class StreamTable:
    def __init__(self, streams: int, classes: int) -> None:
        self.table = np.empty((5, streams), I64)
        self.row_classes, self.column_classes = np.empty((2, classes), U8)

    def arrays(self) -> tuple[Array, Array, Array]:
        return self.table, self.row_classes, self.column_classes

    def contexts(self) -> BatchContexts | None:
        _, row_ends, column_ends, tables, floors = self.table
        if not (rows := int(row_ends[-1])):
            return None
        columns = self.column_classes[: column_ends[-1]]
        return BatchContexts(
            self.row_classes[:rows], row_ends, columns, column_ends, tables, floors
        )

    @property
    def ends(self) -> Array:
        ends: Array = self.table[0]
        return ends

    def contexts_of(self, stream: int) -> Contexts | None:
        _, row_end, column_end, tables, floor = self.table[:, stream].tolist()
        row_start, column_start = self.table[1:3, stream - 1].tolist() if stream else (0, 0)
        classes = self.row_classes[row_start:row_end], self.column_classes[column_start:column_end]
        return Contexts(*classes, tables, floor) if tables > 1 else None
