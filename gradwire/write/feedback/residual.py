"""One tensor's error feedback: x = decay * e + g going in, and e = x - decoded coming out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._kernels import NOTHING, native
from ...errors import InputError
from ...format.builder import TensorBuilder, build_dense, build_entries
from ...format.header import Header
from ...format.segment import Segment, read_segment
from ...format.wire.fields import Cursor
from ...format.wire.limits import Limits
from ...methods.budget.blending import blend_and_survey
from ...methods.entries import Entries
from ...tensors.arrays import Source
from ...tensors.dtypes import Array, DType, widen
from ...tensors.structure import Key
from ...threads import run_all
from ..job import Job

# Below this sum of squares, no sum of layers comes near the largest float32.
_UNSATURATED = 2.0**200
# Values that are worth handing to a thread, and the most that it takes at once.
_THREAD_FROM, _PIECE = 1 << 17, 1 << 20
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
        return tuple.__new__(cls, (source.dtype, source.shape, values, positions))

    def check(self, key: Key, source: Source) -> None:
        if source.shape != self.shape or source.dtype.working is not self.dtype.working:
            raise InputError(
                f"the residual is for {self.dtype.name} {self.shape}, but the tensor is now "
                f"{source.dtype.name} {source.shape}; reset() its name to start afresh"
            ).at(key)


@dataclass(slots=True)
class Sum:
    """x = factor * kept + given, still to be computed. `given` may be narrower than the rest.

    With `columns` it is a matrix for `budget` to survey in the same pass. `energy` is the sum of
    squares, once `add_up` has run.
    """

    kept: Array | None
    factor: float
    given: Array
    x: Entries
    columns: int = 0
    energy: float = 0.0


def sum_of(source: Source, residual: Residual | None, decay: float, spare: Array | None) -> Sum:
    """x is to lie in memory of its own, which is `spare` if that fits."""
    given, positions, working = source.values, source.positions, source.dtype.working
    kept = residual.values if residual else None
    if residual and (positions is not None or residual.positions is not None):
        both = (positions, widen(given)), (residual.positions, residual.values)
        if positions is None or residual.positions is None:
            positions, size = None, source.size
        else:
            positions = np.union1d(positions, residual.positions)
            size = positions.size
        given, kept = (_spread(own, values, positions, size) for own, values in both)
    if spare is None or spare.shape != given.shape or spare.dtype != working:
        spare = np.empty(given.size, working)
    return Sum(kept, decay, given, Entries(spare, positions))


def add_up(sums: list[Sum], threads: int) -> None:
    """Threads take the large ones, the largest first, and in pieces unless they are surveyed."""
    pieces: list[tuple[Sum, int]] = []
    for one in sums:
        if (size := one.given.size) < _THREAD_FROM:
            one.energy = _add(one.kept, one.factor, one.given, one.x.values)
        else:
            pieces += [(one, at) for at in range(0, size, size if one.columns else _PIECE)]
    if pieces:
        pieces.sort(key=lambda piece: -piece[0].given.size)
        energies = run_all([partial(_add_piece, *piece) for piece in pieces], threads)
        for (one, _), energy in zip(pieces, energies, strict=True):
            one.energy += energy


def _add_piece(one: Sum, at: int) -> float:
    kept, given, out = one.kept, one.given, one.x.values
    if not one.columns:
        piece = slice(at, at + _PIECE)
        return _add(None if kept is None else kept[piece], one.factor, given[piece], out[piece])
    first, factor = (given, 0.0) if kept is None else (kept, one.factor)
    if not (found := blend_and_survey(first, factor, given, out, one.columns)):
        return _add(kept, factor, given, out)
    one.x, energy = found
    return energy


def _add(kept: Array | None, factor: float, given: Array, out: Array) -> float:
    given = widen(given)
    energy = (
        native.blend(given, 0.0, given, out)
        if kept is None
        else native.blend(kept, factor, given, out)
    )
    if not math.isfinite(energy):
        # The sum of finite values saturates; a value that came non-finite stays as it came.
        native.clamp(out)
        np.copyto(out, given, where=~np.isfinite(given))
    return energy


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


def subtract_sent(x: Entries, job: Job, header: Header, sent: Sequence[Segment | bytes]) -> float:
    """The sum of squares that the segments leave of x. With feedback, x becomes what they leave."""
    context, energy = job.context, job.energy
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
    is_sum = not header.dtype.is_narrow and not header.based
    if is_sum and segments and segments[0].block.is_factored:
        negated = [replace(one, block=block) for one in segments if (block := one.block.negated())]
        if len(negated) == len(segments) and energy < _UNSATURATED:
            out = x.values if context.feedback else x.values.copy()
            builder = TensorBuilder(header, out, threads=context.threads, onto=True)
            return native.energy(builder.build(negated))
    decoded = build_dense(header, segments, job.base, context.threads)
    decoded = widen(decoded if x.positions is None else decoded[x.positions])
    out = x.values if context.feedback else decoded
    left = native.blend(decoded, -1.0, x.values, out)
    if not math.isfinite(left):
        native.clamp(out)
    return left
