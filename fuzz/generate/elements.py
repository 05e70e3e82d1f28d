"""Bit patterns of elements and reals."""

from dataclasses import dataclass

from ..forge import fields, ids
from .dice import Dice

# The exponent bits, fraction bits and largest finite pattern of each float, by id.
_FORMATS = (
    (11, 52, 0x7FEFFFFFFFFFFFFF),
    (8, 23, 0x7F7FFFFF),
    (5, 10, 0x7BFF),
    (8, 7, 0x7F7F),
    (4, 3, 0x7E),
    (5, 2, 0x7B),
)


@dataclass(frozen=True)
class Palette:
    """The dtype of one tensor, and the binary exponent that its values gather around.

    Values of like size round when added, where random bits would only swamp each other.
    """

    dtype: int
    exponent: int

    @property
    def working(self) -> int:
        return ids.FLOAT64 if self.dtype == ids.FLOAT64 else ids.FLOAT32


def draw_palette(dice: Dice, dtype: int) -> Palette:
    if dtype not in ids.FLOATS or dice.chance(0.6):
        return Palette(dtype, dice.between(-3, 3))
    exponent_bits, fraction_bits, _ = _FORMATS[dice.pick(dtype, dtype, Palette(dtype, 0).working)]
    bias = (1 << (exponent_bits - 1)) - 1
    return Palette(dtype, dice.pick(bias, bias - 2, 1 - bias, 2 - bias - fraction_bits))


def finite(dice: Dice, palette: Palette, stored: int, n: int, headroom: int = 0) -> list[int]:
    """Draw finite patterns of the float `stored`, to be multiplied by about 2^headroom."""
    exponent_bits, fraction_bits, largest = _FORMATS[stored]
    sign, one = exponent_bits + fraction_bits, 1 << fraction_bits
    bias = (1 << (exponent_bits - 1)) - 1
    bits, style = dice.getrandbits, dice.random()
    if style < 0.1:
        magnitudes = [bits(sign) for _ in range(n)]
    elif style < 0.2:
        magnitudes = dice.choices([0, 1, one - 1, one, bias * one, largest - 1, largest], k=n)
    else:
        # One bit more than the tensor can hold makes ties, and a nudge makes near misses.
        kept = dice.pick(fraction_bits, fraction_bits, _FORMATS[palette.dtype][1] + 1, 1)
        kept = min(kept, fraction_bits)
        nudge = dice.chance(0.3)
        lowest = min(palette.exponent - headroom + bias, largest // one) - 2
        magnitudes = []
        for _ in range(n):
            exponent, fraction = lowest + bits(2), bits(kept) << (fraction_bits - kept)
            normal = exponent > 0
            pattern = exponent * one + fraction if normal else (one + fraction) >> (1 - exponent)
            magnitudes.append(abs(pattern + bits(1) - bits(1)) if nudge else pattern)
    return [bits(1) << sign | min(magnitude, largest) for magnitude in magnitudes]


def reals(dice: Dice, palette: Palette, n: int, headroom: int = 0) -> bytes:
    patterns = finite(dice, palette, palette.working, n, headroom)
    return fields.unsigned(patterns, ids.ELEMENT_BYTES[palette.working])


def elements(dice: Dice, palette: Palette, n: int) -> list[int]:
    """Draw any patterns of the tensor's dtype: for floats, infinities and NaN payloads too."""
    dtype = palette.dtype
    if dtype not in ids.FLOATS:
        return dice.symbols(n, 1 if dtype == ids.BOOL else 8 * ids.ELEMENT_BYTES[dtype])
    patterns = finite(dice, palette, dtype, n)
    exponent_bits, fraction_bits, largest = _FORMATS[dtype]
    sign_bit = 1 << (exponent_bits + fraction_bits)
    for _ in range(dice.pick(0, 1, 1 + n // 4)):
        nan = min(largest + 1 + dice.getrandbits(fraction_bits), sign_bit - 1)
        special = dice.pick(0, largest + 1, min(largest + 2, sign_bit - 1), nan, sign_bit - 1)
        patterns[dice.between(0, n - 1)] = special | dice.pick(0, sign_bit)
    return patterns
