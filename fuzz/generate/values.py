"""Value blocks."""

from ..forge import blocks, fields, ids
from .coding import stream
from .dice import Dice
from .elements import Palette, elements, finite, reals

_MAX_ENTRIES = 2**22


def values(dice: Dice, palette: Palette, kind: int, block: int, count: int) -> bytes:
    """Draw a block of `count` values for a layer of `kind`."""
    if block == ids.RAW:
        return _raw(dice, palette, kind, count)
    draw = {ids.AFFINE: _affine, ids.TABLE: _table, ids.GRID: _grid, ids.LOWRANK: _lowrank}[block]
    return draw(dice, palette, count)


def _raw(dice: Dice, palette: Palette, kind: int, count: int) -> bytes:
    if kind == ids.REPLACE:
        stored, patterns = palette.dtype, elements(dice, palette, count)
    elif kind == ids.OFFSET:
        size = ids.ELEMENT_BYTES[palette.dtype]
        stored, patterns = ids.UNSIGNED_OF_SIZE[size], draw_offsets(dice, size, count)
    else:
        stored = dice.pick(palette.working, dice.between(palette.working, ids.FLOAT8_E5M2))
        patterns = finite(dice, palette, stored, count)
    return raw_block(dice, stored, patterns)


def draw_offsets(dice: Dice, size: int, count: int) -> list[int]:
    """Draw values for an `offset` layer on elements of `size` bytes."""
    return dice.symbols(count, dice.edgy(1, 8 * size))


def raw_block(dice: Dice, stored: int, patterns: list[int]) -> bytes:
    size = ids.ELEMENT_BYTES[stored]
    # Each plane is a stream to code, so wide dtypes take planes less often.
    if dice.chance(min(0.6, 1 / size)):
        planes = blocks.split_planes(stored, patterns)
        return blocks.raw_planes(stored, [stream(dice, plane, 8) for plane in planes])
    return blocks.raw(stored, fields.unsigned(patterns, size))


def _width(dice: Dice, most: int) -> int:
    return dice.between(1, 8) if dice.chance(0.6) else dice.edgy(0, most)


def _grouping(dice: Dice, count: int) -> tuple[int, int]:
    """Give the group field and the number of groups."""
    odd = dice.pick(1, count, count + 1, _MAX_ENTRIES)
    group = dice.pick(0, odd, dice.between(1, count), 1 << dice.between(1, 7))
    return group, -(-count // (group or count))


def _affine(dice: Dice, palette: Palette, count: int) -> bytes:
    z = 63 if palette.dtype == ids.FLOAT64 else 31
    group, groups = _grouping(dice, count)
    width = _width(dice, 16)
    zero_width = width + 1 if dice.chance(0.7) else dice.edgy(0, z)
    zero_points: int | bytes
    if dice.chance(0.5):
        (symbol,) = dice.symbols(1, zero_width)
        zero_points = fields.unzigzag(symbol)
    else:
        zero_points = stream(dice, dice.symbols(groups, zero_width), z)
    scales = reals(dice, palette, groups, max(width, zero_width - 1))
    return blocks.affine(scales, zero_points, stream(dice, dice.symbols(count, width), 16), group)


def _table(dice: Dice, palette: Palette, count: int) -> bytes:
    group, groups = _grouping(dice, count)
    if groups == 1 and dice.chance(0.001):
        # Drawing each entry would cost more than all the other messages' tables together.
        size = dice.pick(65536, dice.between(257, 65536))
        entries = reals(dice, palette, 251) * 262
        entries = entries[: size * ids.ELEMENT_BYTES[palette.working]]
    else:
        roomy = groups <= 2 and dice.chance(0.1)
        size = dice.pick(255, 256, 257, dice.between(18, 300)) if roomy else dice.between(1, 17)
        size = min(size, max(600 // groups, 2))
        entries = reals(dice, palette, groups * size)
    codes = [min(code, size - 1) for code in dice.symbols(count, (size - 1).bit_length())]
    return blocks.table(size, entries, stream(dice, codes, 16), group)


def _grid(dice: Dice, palette: Palette, count: int) -> bytes:
    width = dice.pick(3, _width(dice, 30))
    centroids = [reals(dice, palette, 1) for _ in range(dice.between(0, 3))]
    step = reals(dice, palette, 1, max(width - 1, 0))
    codes = stream(dice, dice.symbols(count, width), 30)
    return blocks.grid(step, codes, centroids, trellis=dice.chance(0.5))


def _lowrank(dice: Dice, palette: Palette, count: int) -> bytes:
    columns = min((dice.divisor(count) for _ in range(2)), key=lambda c: c + count // c)
    rows = count // columns
    rank = dice.edgy(1, min(rows, columns, 64 if dice.chance(0.1) else 9))
    # Full widths make both the int16 products and the int32 sums wrap.
    widths = (15, 16, 16) if dice.chance(0.3) else [_width(dice, most) for most in (15, 16, 16)]
    headroom = min(widths[0] + widths[1], 16) + widths[2] - 2
    return blocks.lowrank(
        columns,
        rank,
        reals(dice, palette, 1, headroom),
        stream(dice, dice.symbols(rank, widths[0]), 15),
        stream(dice, dice.symbols(rank * rows, widths[1]), 16),
        stream(dice, dice.symbols(rank * columns, widths[2]), 16),
    )
