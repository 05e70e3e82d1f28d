"""What a tensor will cost at each step, before it is coded."""

import numpy as np

from ...dtypes import F32, Array
from .model import BITS, size_of, summed
from .residual import Band
from .scales import Scales, Side
from .subspace import Subspace

# The steps that a tensor can take, in its own unit: from float32's precision to past its values.
FINEST, COARSEST = -72, 12
NOTCHES = np.arange(FINEST, COARSEST + 1.0)
_STEPS = 2.0 ** (NOTCHES / 2)

# A direction pays when its strength squared, for each entry of its factors, is this many of the
# factors' squared steps.
_WORTH = 0.55
# Noise in the factors is harmless while it is small beside the residual's own variance, so they
# need no finer step than this many times that, squared.
_NOISE = 7.0
# A low-rank layer's framing and tables, as factor entries.
_FRAMING = 200
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 96, 192


class Forecast:
    """Bytes beyond the empty tensor's, and squared error, at each of NOTCHES."""

    __slots__ = ("errors", "fixed", "sizes")

    def __init__(self, sizes: Array, errors: Array, fixed: float = 0) -> None:
        """`fixed` is the part of each size that is known exactly."""
        self.sizes, self.errors, self.fixed = sizes, errors, fixed

    @classmethod
    def of_bands(cls, bands: list[Band], fixed: float) -> "Forecast":
        bits = sum(band.scales.bits(FINEST, NOTCHES.size) for band in bands)
        errors = sum(band.scales.errors(FINEST, NOTCHES.size) for band in bands)
        return cls(fixed + _framed(np.asarray(bits) / 8), np.asarray(errors), fixed)

    def correct(self, notch: float, size: float, error: float) -> None:
        """Makes the curves pass through a measurement."""
        expected = at(self.sizes, notch) - self.fixed
        # Far from the model, a measurement says little about other steps unless it shifts them too.
        ratio = min(max((size - self.fixed + 1) / (expected + 1), 1 / 16), 16)
        self.sizes = self.fixed + (self.sizes - self.fixed) * ratio
        self.errors = self.errors * ((error + 1e-300) / at(self.errors, notch))


def at(curve: Array, notch: float) -> float:
    """Between notches, curves are close to exponential."""
    place = min(max(notch - FINEST, 0), NOTCHES.size - 1.000001)
    low, high = curve[int(place) : int(place) + 2].tolist()
    return float((low + 1e-300) ** (1 - place % 1) * (high + 1e-300) ** (place % 1))


def _framed(sizes: Array) -> Array:
    return np.asarray(sizes + np.minimum(4 * sizes, 16))


class Spectrum:
    """A matrix's directions and a sample of what they leave, from which rank follows step."""

    def __init__(self, matrix: Array, subspace: Subspace, unit: float, energy: float) -> None:
        left, strengths, right = self._subspace = subspace
        rows, columns = matrix.shape
        self._size, self._squares = matrix.size, strengths * strengths
        # What is left after each number of directions, from none on.
        self._left = np.maximum(energy - np.append(0, self._squares.cumsum()), energy * 1e-7)
        self._merits = self._squares / (rows + columns)
        some_rows = _spread_out(left, strengths, _SAMPLE_ROWS)
        some_columns = _spread_out(right, strengths, _SAMPLE_COLUMNS)
        sample = (matrix[some_rows[:, None], some_columns] * (1 / unit)).astype(F32, copy=False)
        useful = int(
            np.count_nonzero(self._merits > _WORTH * _NOISE * self._left[1:] / self._size / 2)
        )
        self._sampled = useful
        own = left[:useful, some_rows].T * strengths[:useful].astype(F32)
        self._scales = Scales(sample - own @ right[:useful, some_columns], 1.0)
        # The typical variance over the mean one: bits follow the first, and energy the second.
        counts = self._scales.counts
        notches = np.arange(counts.size)
        typical = 2.0 ** (float(counts @ notches) / sample.size)
        flatness = max(typical * sample.size / float(counts @ 2.0**notches), 0.05)
        self._noise = _NOISE * flatness * self._left[1:] / self._size
        self._share = self._size / sample.size
        self._framing = _FRAMING / (rows + columns)

    def _ranks(self, steps: Array) -> tuple[Array, Array]:
        """For each step: the rank, and the factors' step."""
        squared = steps[:, None] ** 2 + self._noise
        surplus = self._merits / (_WORTH * squared)
        # A direction's gain, in entries' worth, is about linear in its surplus and then logarithmic.
        gains = np.log(surplus).cumsum(1)
        ranks = np.where(gains.max(1) > self._framing, gains.argmax(1) + 1, 0)
        return ranks, np.sqrt(squared[np.arange(steps.size), ranks - 1])

    def choose(self, notch: float) -> tuple[int, float]:
        ranks, steps = self._ranks(np.array([size_of(notch)]))
        return int(ranks[0]), float(steps[0])

    def forecast(self) -> Forecast:
        left, strengths, right = self._subspace
        ranks, steps = self._ranks(_STEPS)
        used = np.arange(strengths.size) < ranks[:, None]
        gaps = 2 * np.log2(steps[:, None] / strengths)
        bits = np.zeros(NOTCHES.size)
        for factor in (left, right):
            # Each place's scale is taken as the same in every direction.
            side = Side(np.abs(factor[: max(self._sampled, 4)]).mean(0))
            costs = summed(BITS, side.counts, side.lowest, FINEST, NOTCHES.size)
            bits += (np.interp(gaps, NOTCHES, costs) * used).sum(1)
        entries = ranks * (left.shape[1] + right.shape[1])
        remaining = self._left[ranks] + entries * steps**2 / 14
        # The residual is taken to keep the sample's shape, at whatever energy the rank leaves it.
        shifted = NOTCHES - np.log2(remaining / self._left[self._sampled])
        bits += np.interp(shifted, NOTCHES, self._scales.bits(FINEST, NOTCHES.size)) * self._share
        errors = np.log(self._scales.errors(FINEST, NOTCHES.size) + 1e-300)
        errors = np.exp(np.interp(shifted, NOTCHES, errors) - errors[-1]) * remaining
        sizes = np.maximum.accumulate(_framed(bits / 8)[::-1])[::-1]
        return Forecast(sizes, np.maximum.accumulate(errors))


def _spread_out(factor: Array, strengths: Array, count: int) -> Array:
    """Lines taken evenly in order of their energy, so that a few stand well for all."""
    length = factor.shape[1]
    if length <= count:
        return np.arange(length)
    order = (strengths.astype(F32) @ np.abs(factor)).argsort()
    return np.sort(order[(2 * np.arange(count) + 1) * length // (2 * count)])
