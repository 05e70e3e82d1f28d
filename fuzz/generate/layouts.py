"""What a tensor record declares: dtype, shape, layers, parts and transform."""

import math
from collections.abc import Sequence

from ..forge import checks, ids, tensors
from .dice import Dice


def draw_dtype(dice: Dice, *, checked: bool = False) -> int:
    """Favour the floats, since only they have arithmetic. Checks treat all dtypes alike."""
    if dice.version > 1 and dice.chance(0.2):
        return dice.pick(ids.COMPLEX32, ids.BITS16, *ids.CARRIED_AS_BITS)
    if dice.chance(0.6 if checked else 0.75):
        return dice.pick(ids.FLOAT32, *ids.FLOATS)
    return dice.between(ids.COMPLEX64, ids.BOOL)


def draw_shape(dice: Dice, dtype: int, *, small: bool = False) -> list[int]:
    """The odds of the large sizes set the mean cost of a message."""
    if dice.chance(0.03):
        return _empty_shape(dice, dtype)
    roll = dice.random()
    if small or roll < 0.45:
        d = dice.between(1, 12)
    elif roll < 0.87:
        d = dice.between(13, 64)
    elif roll < 0.96:
        d = dice.between(8, 20) * dice.between(8, 20)
    elif roll < 0.999:
        d = dice.between(24, 64) * dice.between(24, 64) + dice.pick(0, 0, 1)
    else:  # Positions that need more than 16 bits.
        d = dice.between(2**16, 2**16 + 5000)
    rank = dice.edgy(5, 32) if dice.chance(0.02) else dice.pick(1, 1, 2, 2, 2, 3, 4)
    if d == 1 and dice.chance(0.5):
        return []
    shape = []
    for _ in range(rank - 1):
        shape.append(dice.divisor(d))
        d //= shape[-1]
    return [*shape, d]


def _empty_shape(dice: Dice, dtype: int) -> list[int]:
    greatest = (2**63 - 1) // ids.ELEMENT_BYTES[dtype]
    shape = [0, *dice.pick([], [0], [3], [2, 5], [2**32 + 1], [greatest])]
    dice.shuffle(shape)
    return shape


def draw_layers(dice: Dice, dtype: int, d: int, based: bool) -> list[int]:
    if d == 0 or dice.chance(0.03):
        return []
    count = dice.edgy(4, 8) if d < 64 and dice.chance(0.03) else dice.pick(1, 1, 1, 1, 2, 2, 3)
    adds = 0
    if dtype in ids.FLOATS and dice.chance(0.8):
        adds = dice.pick(count, dice.between(1, count))
    can_offset = based and dtype not in (ids.BOOL, ids.COMPLEX128)
    others = (ids.REPLACE, ids.OFFSET, ids.OFFSET) if can_offset else (ids.REPLACE,)
    return [ids.ADD] * adds + [dice.pick(*others) for _ in range(count - adds)]


def draw_part_order(dice: Dice, d: int) -> int:
    """Favour several parts, but not hundreds."""
    least = next(order for order in range(8) if d <= 40 * checks.part_elements(order))
    return dice.pick(least, least, least, least + 1, dice.edgy(least, 7))


def draw_transform(dice: Dice, shape: Sequence[int]) -> bytes:
    d = math.prod(shape)
    if dice.chance(0.5):
        return tensors.rotate(dice.pick(dice.between(0, 6), dice.edgy(0, 20)), dice.seed64())
    # A direct DCT costs d times the side of a tile, so large tensors rarely get large tiles.
    if dice.chance(0.3 if d <= 32 else 0.1 if d <= 400 else 0.02):
        return tensors.dct(dice.pick(16, 32, 64, 256, dice.between(9, 256)))
    return tensors.dct(dice.between(1, 8))
