"""Section 2: reals, and arithmetic in the working type.

Python computes in float64. For float32, the sum or product of two float32 values is computed in
float64 and rounded again. That double rounding is harmless, because 53 >= 2 * 24 + 2.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass

from .dtypes import Dtype
from .fields import Body
from .refusals import require

_FLOAT32 = struct.Struct("<f")


def _round_to_float32(x: float) -> float:
    try:
        rounded: float = _FLOAT32.unpack(_FLOAT32.pack(x))[0]
    except OverflowError:
        return math.copysign(math.inf, x)
    return rounded


@dataclass(frozen=True)
class WorkingType:
    size: int
    code: str  # For `struct`.
    largest: float
    round: Callable[[float], float]

    def real(self, i: int) -> float:
        # Integers bound for float32 have at most 32 bits, so `float` is exact and only `round`
        # rounds. For float64 it is the other way about.
        return self.round(float(i))

    def clamp(self, x: float) -> float:
        if math.isfinite(x):
            return x
        return 0.0 if math.isnan(x) else math.copysign(self.largest, x)

    def read(self, body: Body, count: int) -> list[float]:
        """Read `count` fields of type `real`."""
        data = body.take(count * self.size)
        reals = list(struct.unpack(f"<{count}{self.code}", data))
        require(all(map(math.isfinite, reals)), "not-finite")
        return reals


FLOAT32 = WorkingType(4, "f", float.fromhex("0x1.fffffep127"), _round_to_float32)
FLOAT64 = WorkingType(8, "d", float.fromhex("0x1.fffffffffffffp1023"), float)


def working_type(dtype: Dtype) -> WorkingType:
    return FLOAT64 if dtype.name == "float64" else FLOAT32
