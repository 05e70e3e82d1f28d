"""The C inner loops, and the choice of SIMD level.

A kernel returns a negative status where a message breaks a rule; `REFUSALS` names the rule.
"""

import os

import numpy as np

from . import _native as native

__all__ = ["LEVELS", "NOTHING", "REFUSALS", "native", "simd_level", "use_simd"]

LEVELS = ("portable", "avx2", "avx512")[: native.BEST_LEVEL + 1]

REFUSALS = {
    -2: ("not-finite", "a scale, table entry or value to add is not finite"),
    -3: ("bits", "a bit string is not used up exactly"),
    -4: ("symbol", "a symbol is wider than its stream"),
    -5: ("rans-table", "a frequency table is malformed"),
    -6: ("rans-state", "an rANS state starts or ends at the wrong value"),
    -7: ("rans-words", "the rANS words are not used up exactly"),
    -8: ("positions", "positions are repeated, out of order, out of range or miscounted"),
    -9: ("table-code", "a code lies beyond its table"),
}

# Stands for a buffer that a call does not use.
NOTHING = np.empty(0, np.uint8)

_level = LEVELS[-1]


def simd_level() -> str:
    """The instruction set that the kernels are using: portable, avx2 or avx512."""
    return _level


def use_simd(level: str) -> None:
    global _level
    if level not in LEVELS:
        raise ValueError(f"GRADWIRE_SIMD is {level!r}, but this CPU runs only {', '.join(LEVELS)}")
    native.use_level(LEVELS.index(level))
    _level = level


use_simd(os.environ.get("GRADWIRE_SIMD", "").strip().lower() or _level)
