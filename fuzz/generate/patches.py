"""The segments of a patch, and the elements that they lead to."""

from itertools import pairwise

from ..forge import checks, exponent, fields, ids, tensors
from .coding import stream
from .dice import Dice
from .elements import Palette, elements
from .segments import LISTED, WIDE_SPAN, draw_count, draw_positions
from .values import draw_offsets, raw_block

_MOST_PARTS = 5  # That change, so that tiny parts stay cheap.
_MOST_STEPS = 60  # In one class.


def patch_segments(
    dice: Dice, palette: Palette, kind: int, order: int, base: list[int]
) -> tuple[list[bytes], list[int]]:
    """Give the segments of the one layer, which is of `kind`, and the finished elements."""
    size, result, out = ids.ELEMENT_BYTES[palette.dtype], list(base), []
    ranges = _ranges(dice, len(base), checks.part_elements(order))
    for number, (start, span) in enumerate(ranges, 1):
        if kind == ids.OFFSET and dice.chance(0.6):
            encoding, block = ids.EXPONENT, ids.STEPS
            changes, positions, values = _by_class(dice, base[start : start + span], size)
        else:
            dense = span <= WIDE_SPAN and dice.chance(0.2)
            encoding, block = ids.DENSE if dense else dice.pick(*LISTED), ids.RAW
            changes, positions, values = _listed(dice, palette, kind, encoding, span)
        for offset, value in changes.items():
            moved = (base[start + offset] + fields.unzigzag(value)) % 2 ** (8 * size)
            result[start + offset] = moved if kind == ids.OFFSET else value
        segment = tensors.segment(
            values,
            block,
            encoding=encoding,
            count=None if encoding == ids.DENSE else len(changes),
            positions=positions,
            extent=None if span == len(base) and dice.chance(0.7) else (start, span),
            last=number == len(ranges),
        )
        out.append(segment)
    return out, result


def _ranges(dice: Dice, d: int, part: int) -> list[tuple[int, int]]:
    """Draw starts and spans: some parts, each whole or in pieces with some left out."""
    starts = range(0, d, part)
    chosen = set(dice.sample(starts, dice.edgy(1, min(len(starts), _MOST_PARTS))))
    if dice.chance(0.3):  # The last part may be short.
        chosen.add(starts[-1])
    ranges = []
    for start in sorted(chosen):
        end = min(start + part, d)
        cuts = {start, end, *(dice.between(start, end) for _ in range(dice.pick(0, 0, 1, 3)))}
        pieces = [(a, b - a) for a, b in pairwise(sorted(cuts))]
        ranges += [piece for piece in pieces if dice.chance(0.7)] or [dice.pick(*pieces)]
    return ranges


def _listed(
    dice: Dice, palette: Palette, kind: int, encoding: int, span: int
) -> tuple[dict[int, int], bytes, bytes]:
    """Give the value at each offset, and the written positions and values."""
    offsets, positions = list(range(span)), b""
    if encoding != ids.DENSE:
        offsets, positions = draw_positions(dice, encoding, span, draw_count(dice, span))
    if kind == ids.REPLACE:
        stored, values = palette.dtype, elements(dice, palette, len(offsets))
    else:
        size = ids.ELEMENT_BYTES[palette.dtype]
        stored, values = ids.UNSIGNED_OF_SIZE[size], draw_offsets(dice, size, len(offsets))
    return dict(zip(offsets, values, strict=True)), positions, raw_block(dice, stored, values)


def _by_class(dice: Dice, held: list[int], size: int) -> tuple[dict[int, int], bytes, bytes]:
    """Give the same as `_listed`, under `exponent` and `steps`."""
    bounds = _bounds(dice, held, size)
    classes = exponent.members(held, size, bounds)
    surely_changed = dice.pick(*(members for members in classes if members))
    changes: dict[int, int] = {}
    counts, gaps, planes = [], [], []
    for members in classes:
        if members is not surely_changed and (not members or dice.chance(0.25)):
            counts.append(0)
            continue
        most = len(members) if dice.chance(0.1) else min(len(members), _MOST_STEPS)
        numbers = sorted(dice.sample(range(len(members)), draw_count(dice, most)))
        if dice.chance(0.2):
            numbers[-1] = len(members) - 1
        values = draw_offsets(dice, size, len(numbers))
        changes.update(zip((members[number] for number in numbers), values, strict=True))
        counts.append(len(numbers))
        gaps.append(stream(dice, tensors.gaps(numbers), 24))
        planes += [stream(dice, plane, 8) for plane in exponent.step_planes(values, size)]
    return changes, exponent.positions(bounds, counts[:-1], gaps), b"".join(planes)


def _bounds(dice: Dice, held: list[int], size: int) -> list[int]:
    """Most are at a key that occurs or just above one, since only those part any elements."""
    wanted, bounds = dice.pick(dice.between(0, 3), dice.edgy(0, 15)), set()
    while len(bounds) < wanted:
        near = exponent.key(dice.choice(held), size) + dice.between(0, 1)
        bounds.add(min(max(near, 1), 255) if dice.chance(0.7) else dice.edgy(1, 255))
    return sorted(bounds)
