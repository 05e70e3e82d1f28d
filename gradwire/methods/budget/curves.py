"""`Curves`: error against bytes, as arrays with a row for each way of coding something."""

import numpy as np

from ...tensors.dtypes import F32, Array

# The log odds that stand for an error of 0, and of 1.
EXACT, UNSENT = -1000.0, 60.0
# A change of log size that says nothing of a slope; and how much, and how far, a slope may change.
_NOISE, _TILTS, _REACH = 0.015, (0.5, 3), 2


def log_odds(errors: Array) -> Array:
    """Of relative errors. It follows the error where that is small and the gain where that is, so
    it can be interpolated, and corrected by an offset, at both ends."""
    gains = np.maximum(1 - errors, errors * 2.0**-UNSENT)
    return np.asarray(np.log2(np.maximum(errors, 2.0**EXACT) / gains))


def errors_of(odds: Array) -> Array:
    return np.asarray(1 / (1 + np.exp2(-odds)))


def log_sizes(sizes: Array) -> Array:
    return np.asarray(np.log2(np.maximum(sizes, 2.0**-30)))


class Curves:
    """Point k of a row is for the step whose square is 2^(origin + k). Along a row sizes never rise
    and errors never fall. A way that has no step is the same at every point.

    Measurements correct a row by adding to its `size_biases` and `error_biases`, which are
    logarithms too. `biases` is both.
    """

    def __init__(self, sizes: Array, odds: Array, origins: Array) -> None:
        """`sizes` are logarithms of bytes, and `odds` those of relative errors."""
        self.sizes, self.odds = sizes.astype(F32, copy=False), odds.astype(F32, copy=False)
        self.last, self.shifts = sizes.shape[1] - 1, np.zeros((3, len(origins)))
        self.origins, self.size_biases, self.error_biases = self.shifts
        self.biases = self.shifts[1:]
        self.origins[:], self._tilts = origins, np.ones(len(origins))

    def at(self, rows: Array, points: Array) -> tuple[Array, Array]:
        """The logarithms of size and of the error's odds, at points from 0 to `last`."""
        below = np.minimum(points.astype(np.intp), self.last - 1)
        part, low = points - below, rows * (self.last + 1) + below
        high = low + 1
        sizes, odds = self.sizes.take(low), self.odds.take(low)
        return (
            sizes + (self.sizes.take(high) - sizes) * part + self.size_biases.take(rows),
            odds + (self.odds.take(high) - odds) * part + self.error_biases.take(rows),
        )

    def tilt(self, rows: Array, points: Array, before: Array, found: Array) -> None:
        """These rows were corrected to the log sizes `before`, and at these points others have now
        been `found`. Near there, it gives them the slope that the two measurements show."""
        pivots = self.at(rows, points)[0]
        expected, ratios = pivots - before, np.ones(len(rows))
        np.divide(found - before, expected, ratios, where=np.abs(expected) > _NOISE)
        tilts = (self._tilts[rows] * ratios).clip(*_TILTS)
        near = (self.sizes[rows] - (pivots - self.size_biases[rows])[:, None]).clip(-_REACH, _REACH)
        self.sizes[rows] += (tilts / self._tilts[rows] - 1)[:, None] * near
        self.size_biases[rows] += pivots - self.at(rows, points)[0]
        self._tilts[rows] = tilts
