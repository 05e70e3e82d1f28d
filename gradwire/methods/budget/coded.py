"""A tensor's finished segments, with their exact size and, on demand, their exact error."""

from functools import partial

import numpy as np

from ...format.builder import Canvas, paint_entries
from ...format.framing import stored_size
from ...format.segment import Segment, read_segment
from ...format.wire.fields import Cursor
from ...format.wire.limits import DEFAULT_LIMITS
from ...tensors.dtypes import Array
from ...tensors.statistics import products
from ..context import Plan
from ..prepared import Layer, Prepared

# Smaller segments keep their codes, which then cost less than dropping them would.
_DROP_FROM = 1 << 16


def _given(segment: Segment) -> Segment:
    return segment


def layer_of(segments: list[Segment]) -> Layer:
    return [partial(_given, segment) for segment in segments]


class Coded:
    """`error` is squared, in the tensor's own unit; an estimate until `measure` is called.
    It is for one copy of a tied tensor, while `size` is for them all."""

    def __init__(self, prepared: Prepared, plan: Plan, error: float) -> None:
        context = prepared.context
        self.prepared, self.header, self.error = prepared, plan.header, error
        self.segments = [make() for make in plan.makers]
        for segment in self.segments:
            segment.written = segment.written or segment.write(context.size, context.coder)
        self.size = stored_size(self.header, context.number, context.name, self.segments)
        for other in prepared.tied:
            self.size += stored_size(self.header, other.number, other.name, self.segments)

    def plan(self) -> Plan:
        return Plan(self.header, layer_of(self.segments))

    def shrink(self) -> None:
        """Leaves only the bytes of large segments, so that memory follows the message's size."""
        for place, segment in enumerate(self.segments):
            if segment.block.count >= _DROP_FROM and not self.prepared.context.watched:
                data = b"".join(segment.written or ())
                cursor = Cursor(memoryview(data), 0, DEFAULT_LIMITS)
                self.segments[place] = read_segment(cursor, self.header)
                self.segments[place].written = [data[:1], memoryview(data)[1:]]

    def compared(self) -> tuple[Array, Array]:
        """For each of the prepared entries: what it should decode to, and what it does."""
        header, prepared, context = self.header, self.prepared, self.prepared.context
        wanted, positions = prepared.entries.values, prepared.entries.positions
        if header.sparse:
            places, values = paint_entries(header, self.segments)
            decoded = np.zeros(wanted.size, values.dtype)
            decoded[places if positions is None else positions.searchsorted(places)] = values
        else:
            decoded = np.empty(header.size, header.dtype.numpy)
            canvas = Canvas(header, decoded, context.base, threads=context.threads)
            for segment in self.segments:
                canvas.paint(segment)
            canvas.finish()
        if context.base is not None:
            wanted = context.source.dense()
        if prepared.patched is not None:
            wanted = wanted.copy()
            wanted[prepared.patched] = decoded[prepared.patched] = 0
        return wanted, decoded

    def measure(self, unit: float) -> None:
        self.error = products(*self.compared(), unit)[2]
