"""Building a tensor's elements from its segments, as they come.

Memory is written as few times as the layers allow. The first layer stores instead of adding, and
only the gaps that it leaves are zeroed. A lone `add` layer is narrowed a segment at a time, so it
needs no sum of the tensor's size.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np

from .._kernels import native
from ..errors import DecodeError
from ..tensors.dtypes import U8, UNSIGNED, Array, DType, narrow, widen
from ..threads import Pipeline
from .header import ADD, OFFSET, Header
from .indices.exponent import Exponent
from .indices.listed import Delta
from .patch import changes_of
from .segment import Segment

# Handing a smaller segment to another thread costs more than decoding it.
_THREAD_FROM = 1 << 14
_CHUNK = 1 << 16


def put(values: Array, positions: Array, out: Array) -> None:
    if out.itemsize > 8:
        out[positions] = values
    else:
        native.scatter(values, positions, out)


def clear(elements: Array) -> None:
    """By bytes, since float8_e8m0fnu has no zero, and would store one as NaN."""
    elements.view(U8)[:] = 0


class TensorBuilder:
    """Applies one tensor's segments, in order, to flat memory.

    `out` holds anything unless `zeroed`, and may be `base` itself. With `onto`, the layers are
    added to what it holds, which needs `add` layers alone, no transform, and the working type.
    """

    def __init__(
        self,
        header: Header,
        out: Array,
        base: Array | None = None,
        zeroed: bool = False,
        threads: int = 1,
        onto: bool = False,
    ) -> None:
        self._header, self._out, self._base, self._threads = header, out, base, threads
        self._pipeline = Pipeline(threads) if threads > 1 and out.size > _THREAD_FROM else None
        self._layer = self._first_layer = -1
        self._onto = onto
        self._adds = adds = header.kinds.count(ADD)
        # Values from this position on are not yet defined.
        self._filled = out.size if zeroed or onto else 0
        self._sum: Array | None = None
        if adds > 1 or (adds and (header.transform or base is not None)):
            self._sum = out
            if header.dtype.is_narrow or base is not None:
                self._sum, self._filled = np.empty(out.size, header.dtype.working), 0
        elif base is not None:
            out[:] = base
            self._filled = out.size

    def build(self, segments: Iterable[Segment], last: bool = True) -> Array:
        """Applies the next segments. After the `last`, or an error, no thread writes to `out`."""
        try:
            for segment in segments:
                self._apply(segment)
            if last:
                self._close_layer()
                if self._sum is not None:
                    self._finish_sum()
        except BaseException:
            if self._pipeline:
                self._pipeline.abandon()
            raise
        return self._out

    def wait(self) -> None:
        """Lets the threads finish the segments given so far, and raises what they found."""
        if self._pipeline:
            list(self._pipeline.drain())

    def _apply(self, segment: Segment) -> None:
        if segment.layer != self._layer:
            if self._layer >= 0:
                self._close_layer()
            elif not self._onto:
                self._first_layer = segment.layer
            if self._sum is not None and segment.layer >= self._adds:
                self._finish_sum()
            self._layer = segment.layer
        undefined = self._filled
        if (end := segment.start + segment.span) > undefined:
            self._filled = end
        if self._pipeline and segment.block.count >= _THREAD_FROM and segment.span < self._out.size:
            self._pipeline.start(partial(self._write, segment, undefined))
            if self._pipeline.full():
                self._pipeline.next()
        else:
            self._write(segment, undefined)

    def _close_layer(self) -> None:
        if self._pipeline:
            self.wait()
        if self._filled < self._out.size:
            clear((self._out if self._sum is None else self._sum)[self._filled :])
            self._filled = self._out.size

    def _write(self, segment: Segment, undefined: int) -> None:
        fresh = segment.layer == self._first_layer
        target = self._out if self._sum is None else self._sum
        start, end = segment.start, segment.start + segment.span
        try:
            if isinstance(segment.positions, Exponent):
                # It is a patch's only layer, so its range still holds the base.
                changes = changes_of(segment, OFFSET, target, start)[0]
                put(changes.new, np.asarray(changes.where), target)
                return
            positions = segment.positions.array() if segment.positions else None
            if undefined < (start if positions is None else end):
                clear(target[undefined : start if positions is None else end])
            block, dtype = segment.block, self._header.dtype
            if (kind := self._header.kinds[segment.layer]) == OFFSET:
                where = slice(start, end) if positions is None else positions
                _offset(block.elements(), where, target)
            elif kind != ADD:
                if positions is None:
                    block.elements(target[start:end])
                else:
                    put(block.elements(), positions, target)
            elif self._sum is None and dtype.is_narrow:
                values = block.values(dtype.working)
                if positions is None:
                    native.narrow(values, dtype.id, target[start:end])
                else:
                    put(narrow(values, dtype), positions, target)
            elif block.is_factored and segment.span == target.size:
                block.expand_in_threads(target, not fresh, self._threads)
            elif positions is None:
                block.expand(target[start:end], not fresh)
            else:
                sums = np.empty(block.count, dtype.working) if fresh else target[positions]
                block.expand(sums, not fresh)
                put(sums, positions, target)
        except DecodeError as error:
            raise error.at(None, segment.offset) from error.__cause__

    def _finish_sum(self) -> None:
        """Turns the sum into elements."""
        self._close_layer()
        header, sum, out = self._header, self._sum, self._out
        assert sum is not None
        self._sum = None
        if header.transform:
            header.transform.apply(sum, header.shape, inverse=True)
            native.clamp(sum)
        if self._base is not None:
            for at in range(0, out.size, _CHUNK):
                part = slice(at, at + _CHUNK)
                out[part] = plus_base(sum[part], self._base[part], header.dtype)
        elif sum is not out:
            native.narrow(sum, header.dtype.id, out)


def plus_base(sum: Array, base: Array, dtype: DType) -> Array:
    wide = widen(base)
    all_finite = native.add_values(wide, sum, True) == 0
    elements = narrow(sum, dtype)
    if not all_finite:
        keep = ~np.isfinite(wide)
        elements[keep] = base[keep]
    return elements


def _offset(codes: Array, where: slice | Array, out: Array) -> None:
    out.view(UNSIGNED[out.itemsize])[where] += (codes >> 1) ^ -(codes & 1)


def build_dense(
    header: Header, segments: Iterable[Segment], base: Array | None = None, threads: int = 1
) -> Array:
    out = np.empty(header.size, header.dtype.numpy)
    return TensorBuilder(header, out, base, threads=threads).build(segments)


def build_entries(header: Header, segments: list[Segment], threads: int = 1) -> tuple[Array, Array]:
    """The positions and values of a sparse tensor, in memory that follows only their number."""
    found = []
    for segment in segments:
        assert segment.positions
        try:
            found.append(segment.positions.array())
            if len(segments) == 1 and header.kinds[segment.layer] == ADD:
                # The usual case, which an aggregator meets for every tensor of every message.
                return found[0], narrow(segment.block.values(header.dtype.working), header.dtype)
        except DecodeError as error:
            raise error.at(None, segment.offset) from error.__cause__
    positions = found[0] if len(found) == 1 else np.concatenate([np.empty(0, np.int64), *found])
    layered = bool(segments) and segments[0].layer != segments[-1].layer
    if layered:
        positions = np.unique(positions)
    # The entries make a small tensor of their own, with the same layers.
    moved, at = [], 0
    for segment, own in zip(segments, found, strict=True):
        places, span = None, own.size
        if layered:
            known = np.searchsorted(positions, own)
            at, span = int(known[0]), int(known[-1] - known[0]) + 1
            places = Delta(at, span, own.size, known)
        moved.append(Segment(segment.layer, at, span, places, segment.block, offset=segment.offset))
        at += span
    values = np.empty(positions.size, header.dtype.numpy)
    return positions, TensorBuilder(header, values, threads=threads).build(moved)
