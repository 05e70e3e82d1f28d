"""`codebook`: a table of levels, each the mean of the values that round to it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._kernels import native
from ...tensors.dtypes import F64, Array, widen
from ...tensors.statistics import Moments, chunks, moments, unit_of, value_range
from ..context import Context
from ..plan import Rounding
from ..stage import Quantizer
from ..tables import GivenCodes, code_type

_SAMPLE = 1 << 15
_ROUNDS = 40


@dataclass(frozen=True, kw_only=True)
class Codebook(Quantizer):
    """2^`bits` or `bins` levels fitted to the values (Lloyd-Max); or, with `sigmas`, even bins
    that span that many standard deviations about the mean (SparseLoCo). Zeros stay zero."""

    name = "codebook"
    # Taking each bin's mean is a projection, which cannot lengthen the error.
    overshoots = False
    bits: int | None = None
    bins: int | None = None
    sigmas: float | None = None

    def __post_init__(self) -> None:
        self._one_of("bits", "bins")
        self._integer("bits", 1, 12)
        self._integer("bins", 2, 1 << 12)
        self._positive("sigmas")

    def prepare(self, values: Array, context: Context) -> Rounding:
        bins, working = self.bins or 1 << (self.bits or 0), context.dtype.working
        first = moments(values)
        if self.sigmas:
            edges = _even_edges(values, first, bins, self.sigmas)
        else:
            some_zeros = 0 < first.zeros < values.size
            edges = _fitted_edges(values[widen(values) != 0] if some_zeros else values, bins)
        edges = _rounded_up(edges, working)
        unit, pairs = first.unit, np.zeros((edges.size + 1 + bool(first.zeros), 2))
        codes = np.empty(values.size, code_type(len(pairs)))
        for start, part in chunks(values):
            own = codes[start : start + part.size]
            native.bucket(part, edges, own)
            if first.zeros:
                # A bin of their own, or rows that no gradient touched would drift by its mean.
                np.putmask(own, part == 0, edges.size + 1)
            native.bucket_sums(part, 1 / unit, own, pairs)
        table = np.empty(len(pairs), working)
        native.bucket_means(pairs, unit, table)
        return GivenCodes(table, codes)


def _rounded_up(edges: Array, working: np.dtype[Any]) -> Array:
    """The least working values that are at or above the edges, so that comparing is exact."""
    rounded = np.empty(edges.size, working)
    native.round_up(edges, rounded)
    return rounded


def _even_edges(values: Array, first: Moments, bins: int, sigmas: float) -> Array:
    mean = first.total / values.size
    deviation = math.sqrt(moments(values, mean * first.unit).squares / values.size)
    edges = np.empty(bins - 1)
    native.even_edges(mean, deviation, sigmas / bins, first.unit, edges)
    return edges


def _fitted_edges(values: Array, bins: int) -> Array:
    """Lloyd's iteration on a sorted sample, where a bin's mean is a difference of running sums."""
    low, high = value_range(values)
    unit = unit_of(max(-low, high))
    stride = values.size // max(_SAMPLE, 64 * bins) | 1
    sample = np.sort(widen(values[::stride].copy())).astype(F64) / unit
    # The extremes weigh most in the error, and a sample would miss them.
    sample[0], sample[-1] = low / unit, high / unit
    gaps = np.diff(sample)
    if np.count_nonzero(gaps) < bins:
        distinct = np.unique(sample)
        return np.asarray(_between(distinct) * unit)
    # The best density of levels is the cube root of the values'. The square root is near enough
    # to start from, and unlike a cube root it is the same on every machine.
    marks = np.concatenate([[0], np.cumsum(np.sqrt(gaps))])
    levels = sample[np.searchsorted(marks, (np.arange(bins) + 0.5) * (marks[-1] / bins))]
    sums, ends = (
        np.concatenate([[0], np.cumsum(sample - sample[sample.size // 2])]),
        np.empty(0, np.intp),
    )
    for _ in range(_ROUNDS):
        before, ends = (
            ends,
            np.concatenate([[0], sample.searchsorted(_between(levels)), [sample.size]]),
        )
        if np.array_equal(before, ends):
            break
        counts = np.diff(ends)
        means = np.diff(sums[ends]) / np.maximum(counts, 1) + sample[sample.size // 2]
        levels = np.sort(np.where(counts > 0, means, levels))
    return np.asarray(_between(levels) * unit)


def _between(levels: Array) -> Array:
    """Midpoints, each above the lower of its two levels even if those are neighbouring floats."""
    return np.asarray(np.maximum((levels[:-1] + levels[1:]) / 2, np.nextafter(levels[:-1], np.inf)))
