"""What a tensor will cost at each step, before it is coded."""

import numpy as np

from ...tensors.dtypes import F32, Array
from .model import BITS, size_of, summed
from .residual import Band
from .scales import Scales, Side
from .subspace import Subspace, product

# The steps that a tensor can take, in its own unit: from float32's precision to past its values.
FINEST, COARSEST = -72, 12
NOTCHES = np.arange(FINEST, COARSEST + 1.0)
_STEPS = 2.0 ** (NOTCHES / 2)

# A direction pays when its strength squared, for each entry of its factors, is this many of the
# factors' squared steps.
_WORTH = 0.47
# Noise in the factors is harmless while it is small beside the residual's own variance, so they
# need no finer step than this many times that, squared.
_NOISE = 11.0
# The factors' squared step over the nominal one, where the residual is not worth coding.
_FINER = 0.7
# A low-rank layer's framing and tables, as factor entries.
_FRAMING = 200
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 48, 128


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
    """A matrix's directions, from which rank follows step.

    `flatness` is the residual's typical variance over its mean one: bits follow the first, and
    energy the second. `forecast` measures it.
    """

    def __init__(self, subspace: Subspace, energy: float) -> None:
        left, strengths, right = self._subspace = subspace
        self._entries, self._size = left.shape[1] + right.shape[1], left.shape[1] * right.shape[1]
        squares = strengths * strengths
        # What is left after each number of directions, from none on.
        self._left = np.maximum(energy - np.concatenate([[0], squares.cumsum()]), energy * 1e-7)
        self._merits = squares / (self._entries * _WORTH)
        self.flatness = 0.5

    def _ranks(self, steps: Array) -> tuple[Array, Array]:
        """For each step: the rank, and the factors' step."""
        if not self._merits.size:
            return np.zeros(steps.size, np.intp), steps
        noise = self._left[1:] * (_NOISE * self.flatness / self._size)
        squared = np.maximum(_FINER * steps[:, None] ** 2, noise)
        # The logarithm is about the bits that a direction saves for each entry of its factors.
        gains = np.log(self._merits / squared).cumsum(1)
        best = np.arange(steps.size), gains.argmax(1)
        return (best[1] + 1) * (gains[best] > _FRAMING / self._entries), np.sqrt(squared[best])

    def choose(self, notch: float) -> tuple[int, float]:
        ranks, steps = self._ranks(np.array([size_of(notch)]))
        return int(ranks[0]), float(steps[0])

    def forecast(self, matrix: Array, unit: float) -> Forecast:
        left, strengths, right = self._subspace
        useful = self.choose(FINEST)[0]
        sides = [Side(np.abs(factor[: max(useful, 4)]).sum(0)) for factor in (left, right)]
        rows, columns = sides[0].evenly(_SAMPLE_ROWS), sides[1].evenly(_SAMPLE_COLUMNS)
        sample = (matrix[rows].take(columns, 1) * (1 / unit)).astype(F32, copy=False)
        own = left[:useful].take(rows, 1).T * strengths[:useful].astype(F32)
        scales = Scales(sample - product(own, right[:useful].take(columns, 1)), 1.0)
        notches = np.arange(scales.counts.size)
        typical = 2.0 ** (float(scales.counts @ notches) / sample.size)
        self.flatness = max(typical * sample.size / float(scales.counts @ 2.0**notches), 0.05)

        ranks, steps = self._ranks(_STEPS)
        # Each place's scale is taken as the same in every direction.
        costs = sum(summed(BITS, s.counts, s.lowest, FINEST, NOTCHES.size) for s in sides)
        summed_over = max(min(max(useful, 4), strengths.size), 1)
        # Below the noise that factors can bear, finer steps change nothing in them.
        same = max(int(_STEPS.searchsorted(steps[0])) - 1, 0)
        gaps = 2 * np.log2(steps[same:, None] * (summed_over / strengths))
        used = np.arange(strengths.size) < ranks[same:, None]
        bits = (np.interp(gaps, NOTCHES, costs) * used).sum(1)
        bits = np.concatenate([np.full(same, bits[0]), bits])
        remaining = self._left[ranks] + ranks * steps**2 * (self._entries / 14)
        # The residual is taken to keep the sample's shape, at whatever energy the rank leaves it.
        shifted = NOTCHES - np.log2(remaining / self._left[useful])
        share = self._size / sample.size
        bits += np.interp(shifted, NOTCHES, scales.bits(FINEST, NOTCHES.size)) * share
        errors = np.log(scales.errors(FINEST, NOTCHES.size) + 1e-300)
        errors = np.exp(np.interp(shifted, NOTCHES, errors) - errors[-1]) * remaining
        sizes = np.maximum.accumulate(_framed(bits / 8)[::-1])[::-1]
        return Forecast(sizes, np.maximum.accumulate(errors))
