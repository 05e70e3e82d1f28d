"""`Curves`: error against bytes, as arrays with a row for each way of coding something."""

from functools import cached_property

import numpy as np

from ...tensors.dtypes import F32, Array

# The log odds that stand for an error of 0, and of 1.
EXACT, UNSENT = -1000.0, 60.0
# Further apart than any two entries of a row, so that the rows can be searched as one array.
_ROW_GAP = 2048.0


def log_odds(errors: Array) -> Array:
    """Of relative errors. It follows the error where that is small and the gain where that is, so
    it can be interpolated, and corrected by an offset, at both ends."""
    with np.errstate(divide="ignore"):
        odds = np.log2(errors / (1 - np.minimum(errors, 1)))
    return np.asarray(odds.clip(EXACT, UNSENT, out=odds))


def errors_of(odds: Array) -> Array:
    return np.asarray(1 / (1 + np.exp2(-odds)))


def log_sizes(sizes: Array) -> Array:
    return np.asarray(np.log2(np.maximum(sizes, 2.0**-30)))


class Curves:
    """Point k of a row is for the step whose square is 2^(origin + k). Along a row sizes never rise
    and errors never fall. A way that has no step is the same at every point.

    Measurements correct a row by adding to its `size_biases` and `error_biases`, which are
    logarithms too.
    """

    def __init__(self, sizes: Array, odds: Array, origins: Array) -> None:
        """`sizes` are logarithms of bytes, and `odds` those of relative errors."""
        self.sizes, self.odds = sizes.astype(F32, copy=False), odds.astype(F32, copy=False)
        self.origins, self.last = origins, sizes.shape[1] - 1
        self.size_biases, self.error_biases = np.zeros((2, len(origins)))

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

    def within_error(self, rows: Array, odds: Array | float) -> Array:
        """The last point of each row whose error is at most this; or 0, if none is."""
        return self._last_within(self._rising_odds, rows, odds - self.error_biases.take(rows))

    def within_size(self, rows: Array, sizes: Array) -> Array:
        """The first point of each row whose size is at most this; or `last`, if none is."""
        limits = sizes - self.size_biases.take(rows)
        return np.asarray(self.last - self._last_within(self._rising_sizes, rows, limits))

    @cached_property
    def _rising_odds(self) -> Array:
        return self._in_one_order(self.odds)

    @cached_property
    def _rising_sizes(self) -> Array:
        return self._in_one_order(self.sizes[:, ::-1])

    @staticmethod
    def _in_one_order(table: Array) -> Array:
        return np.asarray(table + np.arange(len(table))[:, None] * _ROW_GAP).ravel()

    def _last_within(self, rising: Array, rows: Array, limits: Array) -> Array:
        keys, first = limits.clip(EXACT - 1, UNSENT + 1) + rows * _ROW_GAP, rows * (self.last + 1)
        below = (rising.searchsorted(keys, "right") - 1).clip(first, first + self.last - 1)
        low, high = rising.take(below), rising.take(below + 1)
        part = np.where(keys >= high, 1, (keys - low) / np.maximum(high - low, 1e-30))
        return np.asarray(below - first + np.maximum(part, 0))
