"""The segments of one tensor: their ranges and positions."""

from collections.abc import Sequence
from itertools import pairwise

from ..forge import fields, ids, seeded, tensors
from .coding import stream
from .dice import Dice
from .elements import Palette
from .values import values

LISTED = (ids.INDEX32, ids.INDEX64, ids.DELTA, ids.BITMAP, ids.SEEDED)
WIDE_SPAN = 8000  # A longer range gets few values, to keep the message cheap.


def segments(
    dice: Dice, palette: Palette, layers: Sequence[int], d: int, sparse: bool
) -> list[bytes]:
    plan = [(layer, extent) for layer in range(len(layers)) for extent in _ranges(dice, d)]
    plan = plan or [(dice.between(0, len(layers) - 1), (0, d))]
    out = []
    for number, (layer, (start, span)) in enumerate(plan, 1):
        dense = not sparse and span <= WIDE_SPAN and dice.chance(0.45)
        encoding = ids.DENSE if dense else dice.pick(*LISTED)
        count = span if dense else draw_count(dice, span)
        block = ids.RAW
        if layers[layer] == ids.ADD:
            block = dice.between(ids.RAW, ids.LOWRANK if dense else ids.GRID)
        segment = tensors.segment(
            values(dice, palette, layers[layer], block, count),
            block,
            encoding=encoding,
            count=None if dense else count,
            positions=b"" if dense else draw_positions(dice, encoding, span, count)[1],
            extent=None if span == d and dice.chance(0.8) else (start, span),
            layer=layer,
            last=number == len(plan),
        )
        out.append(segment)
    return out


def _ranges(dice: Dice, d: int) -> list[tuple[int, int]]:
    """Draw the starts and spans of one layer: none, the whole, or pieces with some left out."""
    if dice.chance(0.75):
        return [] if dice.chance(0.15) else [(0, d)]
    cuts = sorted({0, d, *(dice.between(0, d) for _ in range(dice.between(1, 3)))})
    return [(a, b - a) for a, b in pairwise(cuts) if dice.chance(0.7)]


def draw_count(dice: Dice, span: int) -> int:
    if span > WIDE_SPAN:
        return dice.between(1, 40)
    return dice.pick(dice.edgy(1, span), dice.between(1, span), dice.between(1, 1 + span // 8))


def draw_positions(dice: Dice, encoding: int, span: int, count: int) -> tuple[list[int], bytes]:
    """Give ascending offsets from the start of the range, and the fields that say so."""
    if encoding == ids.SEEDED:
        seed = dice.seed64()
        return seeded.offsets(seed, span, count), fields.unsigned([seed], 8)
    if dice.chance(0.15):
        first = dice.edgy(0, span - count)
        offsets = list(range(first, first + count))
    else:
        offsets = sorted(dice.sample(range(span), count))
    if encoding == ids.BITMAP:
        return offsets, stream(dice, tensors.bitmap(offsets, span), 8)
    if encoding == ids.DELTA:
        return offsets, stream(dice, tensors.gaps(offsets), 64)
    return offsets, stream(dice, offsets, 32 if encoding == ids.INDEX32 else 64)
