"""What a step costs in bits and error, for values of a known scale: a guide, which measurements
then correct.

Steps and scales are counted in *notches*: half octaves, so notch n is 2^(n/2). A scale is a mean
magnitude. The tables were measured with this package's own rounding, on Student's t with 7 degrees
of freedom, which is about what gradients look like once rows and columns are scaled.
"""

import math

import numpy as np

from ...tensors.dtypes import Array

# The notch of the step less that of the scale; then the bits, and the error over the scale squared.
_GAPS = np.array([-4, -2, -1, 0, 1, 2, 3, 4, 5, 6, 8, 12])
_BITS = np.array([4.21, 3.25, 2.77, 2.29, 1.79, 1.27, 0.69, 0.132, 0.0158, 0.00254, 2.14e-05, 0])
_ERRORS = np.array(
    [0.00561, 0.0218, 0.0432, 0.0863, 0.173, 0.355, 0.746, 1.43, 1.67, 1.72, 1.74, 1.74]
)

# The squared steps of error that one more bit would save: 2 ln 2 times a uniform quantizer's 1/12.
SLOPE = 0.1155

# Wide enough for any gap between two notches of a float64.
_REACH = 2200
_ALL = np.arange(-_REACH, _REACH + 1)
_FINE = np.minimum(_ALL - _GAPS[0], 0)
BITS = np.interp(_ALL, _GAPS, _BITS) - _FINE / 2
ERRORS = np.interp(_ALL, _GAPS, _ERRORS) * 2.0 ** np.maximum(_FINE, -200)


def notch_of(size: float) -> float:
    return 2 * math.log2(size)


def size_of(notch: float) -> float:
    return float(2.0 ** (notch / 2))


def convolved(x: Array, y: Array) -> Array:
    return np.correlate(x, y[::-1], "full")


def summed(table: Array, counts: Array, lowest: int, first: int, length: int) -> Array:
    """The table's total over values that number `counts` at each scale from notch `lowest` up, for
    `length` steps from notch `first` up."""
    return np.correlate(window(table, lowest, counts.size, first, length), counts[::-1])


def window(table: Array, lowest: int, scales: int, first: int, length: int) -> Array:
    """The table at each gap between those steps and scales, from the least gap up."""
    start = _REACH + first - (lowest + scales - 1)
    return table[start : start + length + scales - 1]
