"""A tensor's finished segments, with their exact size and, on demand, their exact error."""

import numpy as np

from ...format.builder import build_dense, build_entries
from ...format.framing import stored_size
from ...format.segment import EncodedSegment, read_segment
from ...format.wire.fields import Cursor
from ...format.wire.limits import DEFAULT_LIMITS
from ...tensors.dtypes import Array
from ...tensors.statistics import products
from ..plan import Plan
from ..prepared import Prepared
from ..segments import encode_segment

# Smaller segments keep their codes, which then cost less than dropping them would.
_DROP_FROM = 1 << 16


class Coded:
    """`error` is squared, in the tensor's own unit; an estimate until `measure` is called.
    It is for one copy of a tied tensor, while `size` is for them all."""

    def __init__(self, prepared: Prepared, plan: Plan, error: float) -> None:
        context = prepared.context
        self.prepared, self.header, self.error = prepared, plan.header, error
        self.segments = [encode_segment(segment, context) for segment in plan.segments]
        self.size = stored_size(self.header, context.number, context.name, self.segments)
        for other in prepared.tied:
            self.size += stored_size(self.header, other.number, other.name, self.segments)

    def shrink(self) -> None:
        """Leaves only the bytes of large segments, so that memory follows the message's size."""
        for place, one in enumerate(self.segments):
            if (
                one.segment.block.count >= _DROP_FROM
                and not self.prepared.context.needs_reconstruction
            ):
                data = b"".join(one.parts)
                read = read_segment(Cursor(memoryview(data), 0, DEFAULT_LIMITS), self.header)
                self.segments[place] = EncodedSegment(read, [data[:1], memoryview(data)[1:]])

    def compared(self) -> tuple[Array, Array]:
        """For each of the prepared entries: what it should decode to, and what it does."""
        header, prepared, context = self.header, self.prepared, self.prepared.context
        wanted, positions = prepared.entries.values, prepared.entries.positions
        segments = [encoded.segment for encoded in self.segments]
        if header.sparse:
            places, values = build_entries(header, segments)
            decoded = np.zeros(wanted.size, values.dtype)
            decoded[places if positions is None else positions.searchsorted(places)] = values
        else:
            decoded = build_dense(header, segments, prepared.base, context.threads)
        if prepared.base is not None:
            wanted = prepared.source.dense()
        if prepared.patched is not None:
            wanted = wanted.copy()
            wanted[prepared.patched] = decoded[prepared.patched] = 0
        return wanted, decoded

    def measure(self, unit: float) -> None:
        self.error = products(*self.compared(), unit)[2]
