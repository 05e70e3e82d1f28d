"""Coding a part as a few levels that fit its values, where no grid does.

A grid has a level at zero and expects values to thin out away from it. Values that were quantized
already, or that fill their range evenly, do better with levels of their own. Merging neighbouring
levels, cheapest first, gives a chain of quantizers from the exact one down to the mean. Between two
of them, the start of the part takes the finer and the rest the coarser.
"""

from typing import NamedTuple

import numpy as np

from ..._kernels import native
from ...format.values import AffineBlock, Block, TableBlock
from ...tensors.dtypes import F64, U8, U16, UNSIGNED, Array, narrow, widen
from ..context import Context
from ..entries import Entries
from ..plan import Rounding
from ..segments import cut
from .coded import Coded, as_bytes, true_error
from .parts import Part

# Values fill their range evenly if the largest is within this many of their root mean squares.
_EVEN = 2.2
# In bytes: a table segment's fields with its stream's, and a level's entry in the entropy table.
_SEGMENT_BYTES, _ENTRY_BYTES = 14, 1.2
# Fewer values cannot pay for a table. The distinct ones are looked for in a sample of this many.
LEVELS_FROM, _SAMPLE = 256, 1 << 14
_TRIES = 4
_PIECE = 1 << 16
# How many steps the largest magnitude may be.
_REACHES = np.concatenate([np.arange(2, 32) / 2, np.arange(16, 256)])


class Table(NamedTuple):
    """For values that are codes already."""

    table: Array

    def round(self, values: Array, offset: int, context: Context) -> Block:
        return TableBlock.single(self.table, values)


class _Multiples(NamedTuple):
    step: Array
    zero_point: Array

    def round(self, values: Array, offset: int, context: Context) -> Block:
        return AffineBlock(values.size, values.size, self.step, self.zero_point, values)


def as_multiples(bins: Array, levels: Array, step: Array) -> tuple[Array, Rounding]:
    """Codes and their rounding, for values that are their bin's level times the one `step`."""
    zero = -int(levels.min())
    point = np.array([2 * zero if zero >= 0 else -2 * zero - 1], UNSIGNED[step.itemsize])
    codes = (levels + zero).astype(U8 if levels.max() + zero < 256 else U16)
    return codes[bins], _Multiples(step, point)


class _Quantizer(NamedTuple):
    """Each level takes the bins from its start on. Its bits and error are for all the values."""

    starts: Array
    bits: float
    error: float


def suits_levels(survey: Array, sizes: Array) -> Array:
    """Which of these surveyed parts do. Mostly zeros are better listed."""
    few = survey[:, native.DISTINCT] <= np.minimum(native.MOST_DISTINCT, sizes / 8)
    even = survey[:, native.LARGEST] ** 2 * sizes < _EVEN**2 * survey[:, native.ENERGY]
    even &= survey[:, native.MEAN] ** 2 * sizes < survey[:, native.ENERGY] * 0.9
    dense = 20 * survey[:, native.NONZEROS] > sizes
    return np.asarray((few | even) & dense & (sizes >= LEVELS_FROM))


class Levels:
    """A part's chain of quantizers."""

    def __init__(self, part: Part) -> None:
        self._part, values = part, widen(part.values)
        low, high = float(values.min()), float(values.max())
        self._top, self._working = max(high, -low), values.dtype
        binned = _binned(values, self._top, low / self._top, high / self._top)
        self._bins, self._counts, self._sums, self._energy = binned
        self._chain = _chain(self._counts, self._sums, self._energy)
        self._errors = np.array([one.error for one in self._chain]) / self._energy
        self._code_bytes = np.array([one.bits for one in self._chain]) / 8
        levels = np.array([one.starts.size for one in self._chain])
        self._fixed_bytes = _SEGMENT_BYTES + (values.itemsize + _ENTRY_BYTES) * levels

    def within(self, room: int, rival: float) -> Coded | None:
        """In at most `room` bytes, unless that promises no less than the `rival` relative error."""
        merged = self._merged(room, rival)
        return self._evenly_spaced(room, merged.error if merged else rival) or merged

    def _evenly_spaced(self, room: int, rival: float) -> Coded | None:
        """Multiples of a step need no table. Some steps fall close to the values, or so close that
        a narrow dtype rounds to them, and only trying many finds those."""
        part, counts = self._part, self._counts
        means = self._sums / np.maximum(counts, 1)
        levels = np.rint(means * _REACHES[:, None])
        with np.errstate(all="ignore"):
            steps = (self._top / _REACHES).astype(self._working)
            products = np.nan_to_num(levels.astype(self._working) * steps[:, None])
        found = widen(narrow(products.ravel(), part.dtype)).reshape(levels.shape).astype(F64)
        errors = self._errors[0] + np.square(found / self._top - means) @ counts / self._energy
        for reach in np.argsort(errors, kind="stable")[: np.count_nonzero(errors < rival)].tolist():
            own = np.bincount((levels[reach] - levels[reach].min()).astype(np.intp), counts)
            bits = -(own @ np.log2(np.maximum(own, 1) / part.size))
            if bits / 8 + own.size / 2 + _SEGMENT_BYTES > room:
                continue
            segments = self._written(0, *as_multiples(self._bins, levels[reach], steps[[reach]]))
            if (coded := Coded.of(part, ((), (), segments), 1.0)).size <= room:
                coded.error = true_error(part, coded)
                return coded if coded.error < rival else None
        return None

    def _merged(self, room: int, rival: float) -> Coded | None:
        codes, errors, part = self._code_bytes, self._errors, self._part
        sizes = codes + self._fixed_bytes
        # For each pair of a finer and a coarser quantizer, the finer one's share of values.
        spare = room - sizes - self._fixed_bytes[:, None] - _SEGMENT_BYTES
        shares = np.triu((spare / np.maximum(codes[:, None] - codes, 1e-9)).clip(0, 1), 1)
        mixed = errors + (errors[:, None] - errors) * shares
        mixed[:, sizes > room + _SEGMENT_BYTES] = np.inf
        for _ in range(_TRIES):
            finer, coarser = divmod(int(mixed.argmin()), len(mixed))
            if not mixed[finer, coarser] < rival:
                break
            split = int(shares[finer, coarser] * part.size)
            for _ in range(_TRIES if split else 1):
                segments = self._tabled(0, split, finer) + self._tabled(split, part.size, coarser)
                if (found := Coded.of(part, ((), (), segments), 1.0)).size <= room:
                    found.error = true_error(part, found)
                    return found
                each = (codes[finer] - codes[coarser]) / part.size
                split = max(split - int((found.size - room + 2) / each), 0) if split else 0
            mixed[:, coarser] = np.inf
        return None

    def _tabled(self, start: int, end: int, quantizer: int) -> list[bytes]:
        starts = self._chain[quantizer].starts
        means = np.add.reduceat(self._sums, starts) / np.add.reduceat(self._counts, starts)
        codes = (starts.searchsorted(np.arange(self._counts.size), "right") - 1).astype(U8)
        table = Table((means * self._top).astype(self._working))
        return self._written(start, codes[self._bins[start:end]], table)

    def _written(self, start: int, codes: Array, rounding: Rounding) -> list[bytes]:
        part = self._part
        positions = None if part.positions is None else part.positions[start : start + codes.size]
        alone = part.count == 1 and codes.size == part.size
        plans = cut(0, Entries(codes, positions), rounding, part.prepared.context, 1 << 19, alone)
        for plan in plans if positions is None else ():
            plan.start += part.start + start
        return as_bytes(plans, part.prepared)


def _binned(
    values: Array, top: float, low: float, high: float
) -> tuple[Array, Array, Array, float]:
    """Each value's bin; each bin's count and sum; and the sum of squares. Sums, and the values'
    range from `low` to `high`, are in units of `top`. A few distinct values have a bin each, and
    otherwise the bins are equally wide."""
    most = native.MOST_DISTINCT
    distinct = np.unique(np.divide(values[:: values.size // _SAMPLE | 1], top, dtype=F64))
    edges = (distinct[1:] + distinct[:-1]) / 2
    bins, counts, sums, energy = np.empty(values.size, U8), np.zeros(most), np.zeros(most), 0.0
    # In pieces, so that float64 takes little memory.
    for at in range(0, values.size, _PIECE):
        scaled = np.divide(values[at : at + _PIECE], top, dtype=F64)
        if distinct.size > most:
            own = ((scaled - low) * (most / (high - low))).astype(np.intp).clip(max=most - 1)
        else:
            own = edges.searchsorted(scaled)
        bins[at : at + _PIECE] = own
        counts += np.bincount(own, minlength=most)
        sums += np.bincount(own, scaled, most)
        energy += float(np.square(scaled).sum())
    used = int(bins.max()) + 1
    return bins, counts[:used], sums[:used], energy


def _chain(counts: Array, sums: Array, energy: float) -> list[_Quantizer]:
    """From every bin apart to all in one. Each step merges the two neighbours that add the least
    error for the bits that they save."""
    starts, total, chain = np.flatnonzero(counts), counts.sum(), []
    starts[0] = 0
    while True:
        n, means = np.add.reduceat(counts, starts), np.add.reduceat(sums, starts)
        means /= n
        logs = n * np.log2(n)
        bits = float(total * np.log2(total) - logs.sum())
        chain.append(_Quantizer(starts, bits, max(energy - float(n @ means**2), 0)))
        if starts.size == 1:
            return chain
        both = n[1:] + n[:-1]
        saved = both * np.log2(both) - logs[1:] - logs[:-1] + 8 * (4 + _ENTRY_BYTES)
        added = n[1:] * n[:-1] / both * np.diff(means) ** 2
        starts = np.delete(starts, (added / saved).argmin() + 1)
        if 1 < starts.size <= 8:
            starts = _moved_to_midpoints(starts, counts, sums)


def _moved_to_midpoints(starts: Array, counts: Array, sums: Array) -> Array:
    """Lloyd's iteration, since merging alone leaves the last few levels uneven."""
    centres = np.maximum.accumulate(np.where(counts, sums / np.maximum(counts, 1), -np.inf))
    for _ in range(8):
        means = np.add.reduceat(sums, starts) / np.add.reduceat(counts, starts)
        moved = np.append(0, centres.searchsorted((means[1:] + means[:-1]) / 2))
        if np.array_equal(moved, starts) or np.diff(moved).min() <= 0 or moved[-1] >= counts.size:
            break
        starts = moved
    return starts
