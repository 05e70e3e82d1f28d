"""The constants that were fitted to data. `python -m benchmarks.fit_budget` fits them again."""

from functools import cache
from typing import NamedTuple

import numpy as np

from ...tensors.dtypes import F32, Array


class Constants(NamedTuple):
    """In the order of `constants` in matrices.h. Steps are shares of the nominal one."""

    # The squared steps of error that a bit is worth: 2 ln 2 times a uniform quantizer's 1/12.
    slope: float = 0.1155
    # Rounding alone and on the trellis: the step, the scale of z and its cap (see rounding.h).
    plain_step: float = 0.9
    plain_price: float = 0.265
    plain_cap: float = 1.25
    trellis_step: float = 0.61
    trellis_price: float = 0.56
    busy_trellis_price: float = 0.37
    trellis_cap: float = 2.0
    # The trellis loses where values get fewer bits than this.
    trellis_from_bits: float = 0.4
    # Added to a factor's magnitude before it is rounded down. Below a half it widens zero's bin.
    factor_rounding: float = 0.42
    factor_step: float = 0.74
    # The factors' squared step need be no less than this many times the variance that they leave.
    factor_noise: float = 11.0
    # The bits that a value saves by knowing its scale, over the variance of the log scales; and
    # what a line's class costs beyond its entropy.
    context_gain: float = 0.12
    class_bits: float = 0.6
    # For forecasts: the error of a value that is not rounded to zero, in squared steps; and what
    # the trellis adds to a value's bits and error, at low rates and at high.
    cell_error: float = 0.08
    low_rate_bits: float = 0.0
    low_rate_error: float = -0.01
    high_rate_bits: float = -0.13
    high_rate_error: float = 0.0155


FITTED = Constants()


@cache
def _as_array(constants: Constants) -> Array:
    return np.array(constants, F32)


def for_kernels() -> Array:
    return _as_array(FITTED)
