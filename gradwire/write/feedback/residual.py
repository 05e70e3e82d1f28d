"""One tensor's error feedback: x = decay * e + g going in, and e = x - decoded coming out."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._kernels import NOTHING, native
from ...errors import InputError
from ...format.builder import TensorBuilder, build_dense, build_entries
from ...format.header import Header
from ...format.segment import Segment, read_segment
from ...format.wire.fields import Cursor
from ...format.wire.limits import Limits
from ...methods.entries import Entries
from ...tensors.arrays import Source
from ...tensors.dtypes import Array, DType, widen
from ...tensors.structure import Key
from ..planning import Job

# Below this sum of squares, no sum of layers comes near the largest float32.
_UNSATURATED = 2.0**200
# An encoder trusts the segments that it has just written.
_OWN_LIMITS = Limits(max_factor_rank=1 << 62)


class Residual(NamedTuple):
    """In the working type: dense, or at ascending `positions` if only sparse inputs have come."""

    dtype: DType
    shape: tuple[int, ...]
    values: Array
    positions: Array | None

    @classmethod
    def of(cls, left: Entries, source: Source) -> "Residual":
        values, positions = left.values, left.positions
        if positions is not None:
            nonzero = values != 0
            values, positions = values[nonzero], positions[nonzero]
        return cls(source.dtype, source.shape, values, positions)

    def check(self, key: Key, source: Source) -> None:
        if source.shape != self.shape or source.dtype.working != self.dtype.working:
            raise InputError(
                f"the residual is for {self.dtype.name} {self.shape}, but the tensor is now "
                f"{source.dtype.name} {source.shape}; reset() its name to start afresh"
            ).at(key)


def add_residual(
    source: Source, residual: Residual | None, decay: float, spare: Array | None
) -> tuple[Entries, float]:
    """x in memory of its own, which is `spare` if that fits, and its sum of squares."""
    given, positions = widen(source.values), source.positions
    kept, factor = (given, 0.0) if residual is None else (residual.values, decay)
    if residual and (positions is not None or residual.positions is not None):
        both = (positions, given), (residual.positions, kept)
        if positions is None or residual.positions is None:
            positions, size = None, source.size
        else:
            positions = np.union1d(positions, residual.positions)
            size = positions.size
        given, kept = (_spread(own, values, positions, size) for own, values in both)
    fits = spare is not None and spare.shape == given.shape and spare.dtype == given.dtype
    x = spare if fits and spare is not None else np.empty_like(given)
    energy = native.blend(kept, factor, given, x)
    if not math.isfinite(energy):
        # The sum of finite values saturates; a value that came non-finite stays as it came.
        native.clamp(x)
        np.copyto(x, given, where=~np.isfinite(given))
    return Entries(x, positions), energy


def covering(x: Entries, other: Entries, source: Source) -> Entries:
    """x, with a zero at each position that only `other` has."""
    if x.positions is None:
        return x
    positions = None if other.positions is None else np.union1d(x.positions, other.positions)
    size = source.size if positions is None else positions.size
    return Entries(_spread(x.positions, x.values, positions, size), positions)


def _spread(own: Array | None, values: Array, positions: Array | None, size: int) -> Array:
    if own is None:
        return values
    out = np.zeros(size, values.dtype)
    out[own if positions is None else positions.searchsorted(own)] = values
    return out


def _parsed(data: bytes, header: Header) -> Segment:
    return read_segment(Cursor(memoryview(data), 0, _OWN_LIMITS), header)


def subtract_sent(
    x: Entries, energy: float, job: Job, header: Header, sent: list[Segment | bytes]
) -> float:
    """The sum of squares that the segments leave of x. With feedback, x becomes what they leave."""
    context = job.context
    if not context.needs_reconstruction:
        # The records have been written, so x may change even if they were views of it.
        return (
            native.blend(widen(job.source.values), -1.0, x.values, x.values)
            if context.feedback
            else 0.0
        )
    segments = [_parsed(one, header) if isinstance(one, bytes) else one for one in sent]
    if header.sparse:
        places, values = build_entries(header, segments)
        places = places if x.positions is None else x.positions.searchsorted(places)
        out = x.values if context.feedback else NOTHING
        lost, left = native.subtract_at(widen(values), places, x.values, out)
        # Only these entries change, so the sum of squares is mended instead of taken again.
        return max(energy - lost, 0.0) + left
    # Low-rank layers come off one after the other, which spares building their sum in memory.
    # That gives what the decoder will, unless it narrows or saturates the sum.
    if segments and segments[0].block.is_factored and not header.dtype.is_narrow:
        negated = [replace(one, block=block) for one in segments if (block := one.block.negated())]
        if len(negated) == len(segments) and energy < _UNSATURATED:
            out = x.values if context.feedback else x.values.copy()
            builder = TensorBuilder(header, out, threads=context.threads, onto=True)
            return native.energy(builder.build(negated))
    decoded = build_dense(header, segments, threads=context.threads)
    decoded = widen(decoded if x.positions is None else decoded[x.positions])
    out = x.values if context.feedback else decoded
    left = native.blend(decoded, -1.0, x.values, out)
    if not math.isfinite(left):
        native.clamp(out)
    return left
