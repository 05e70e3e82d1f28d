"""Section 5.1: the dtypes, and exact conversion between float bits and Python floats."""

import math
from dataclasses import dataclass
from functools import cached_property

from .refusals import require


@dataclass(frozen=True)
class FloatFormat:
    exponent_bits: int
    fraction_bits: int
    largest: int

    @cached_property
    def sign_bit(self) -> int:
        return 1 << (self.exponent_bits + self.fraction_bits)

    @cached_property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    def is_finite(self, bits: int) -> bool:
        return bits % self.sign_bit <= self.largest

    def widen(self, bits: int) -> float:
        """Give the value of finite bits. A Python float holds every one exactly."""
        negative, magnitude = divmod(bits, self.sign_bit)
        exponent, significand = divmod(magnitude, 1 << self.fraction_bits)
        if exponent > 0:
            significand += 1 << self.fraction_bits
        value = math.ldexp(significand, max(exponent, 1) - self.bias - self.fraction_bits)
        return -value if negative else value

    def narrow(self, value: float) -> int:
        """Give the bits nearest to a finite value, saturating at the largest."""
        sign = self.sign_bit if math.copysign(1.0, value) < 0 else 0
        if value == 0:
            return sign
        lowest = 1 - self.bias
        exponent = max(math.frexp(value)[1] - 1, lowest)
        # Scaling by a power of two is exact, and `round` takes ties to even.
        significand = round(math.ldexp(abs(value), self.fraction_bits - exponent))
        # Adding lets the leading bit, or a carry from rounding, raise the exponent field.
        magnitude = ((exponent - lowest) << self.fraction_bits) + significand
        return sign | min(magnitude, self.largest)


@dataclass(frozen=True)
class Dtype:
    id: int
    name: str
    size: int
    format: FloatFormat | None = None  # Only the floats have one.
    version: int = 1  # The first that has it.


DTYPES = (
    Dtype(0, "float64", 8, FloatFormat(11, 52, 0x7FEFFFFFFFFFFFFF)),
    Dtype(1, "float32", 4, FloatFormat(8, 23, 0x7F7FFFFF)),
    Dtype(2, "float16", 2, FloatFormat(5, 10, 0x7BFF)),
    Dtype(3, "bfloat16", 2, FloatFormat(8, 7, 0x7F7F)),
    Dtype(4, "float8_e4m3fn", 1, FloatFormat(4, 3, 0x7E)),
    Dtype(5, "float8_e5m2", 1, FloatFormat(5, 2, 0x7B)),
    Dtype(6, "complex64", 8),
    Dtype(7, "complex128", 16),
    Dtype(8, "int8", 1),
    Dtype(9, "int16", 2),
    Dtype(10, "int32", 4),
    Dtype(11, "int64", 8),
    Dtype(12, "uint8", 1),
    Dtype(13, "uint16", 2),
    Dtype(14, "uint32", 4),
    Dtype(15, "uint64", 8),
    Dtype(16, "bool", 1),
    Dtype(17, "float8_e4m3fnuz", 1, version=2),
    Dtype(18, "float8_e5m2fnuz", 1, version=2),
    Dtype(19, "float8_e8m0fnu", 1, version=2),
    Dtype(20, "float4_e2m1fn_x2", 1, version=2),
    Dtype(21, "float4_e2m1fn", 1, version=2),
    Dtype(22, "float6_e2m3fn", 1, version=2),
    Dtype(23, "float6_e3m2fn", 1, version=2),
    Dtype(24, "int4", 1, version=2),
    Dtype(25, "uint4", 1, version=2),
    Dtype(26, "complex32", 4, version=2),
    Dtype(27, "bits8", 1, version=2),
    Dtype(28, "bits16", 2, version=2),
    Dtype(29, "bits1x8", 1, version=2),
    Dtype(30, "bits2x4", 1, version=2),
    Dtype(31, "bits4x2", 1, version=2),
)
BY_NAME = {dtype.name: dtype for dtype in DTYPES}


def dtype_of(dtype_id: int, version: int) -> Dtype:
    require(dtype_id < len(DTYPES) and DTYPES[dtype_id].version <= version, "dtype")
    return DTYPES[dtype_id]
