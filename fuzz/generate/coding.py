"""Streams: given symbols, under any coder with any parameters that can hold them."""

from collections import Counter
from collections.abc import Sequence

from ..forge import ids, rans, streams
from .dice import Dice


def stream(dice: Dice, symbols: Sequence[int], most: int, *, classes: bool = False) -> bytes:
    """Write a `stream(len(symbols), most)`. A stream of `classes` may not have contexts."""
    needed = max(symbols).bit_length()
    width = needed if dice.chance(0.6) else dice.edgy(needed, most)
    coder = dice.pick(*dice.coders)
    if coder == ids.NONE:
        return streams.none(symbols, width)
    if coder == ids.RICE:
        fitting = max((sum(symbols) // len(symbols)).bit_length() - 1, 0)
        shift = dice.pick(fitting, dice.edgy(0, width))
        escaped = [dice.between(0, len(symbols) - 1)] if dice.chance(0.2) else []
        return streams.rice(symbols, width, shift, escaped)
    if coder == ids.ZSTD:
        return streams.zstd(symbols, width, dice.pick(2**17, dice.between(1, 64)))
    if coder == ids.DEFLATE:
        return streams.deflate(symbols, width, dice.pick(0, 1, 9))
    if coder == ids.CONTEXTS and not classes:
        return _with_contexts(dice, symbols, width)
    return rans.stream(_encode(dice, symbols, width, 1, [0] * len(symbols)), width)


def _with_contexts(dice: Dice, symbols: Sequence[int], width: int) -> bytes:
    columns = dice.divisor(len(symbols))
    tables = dice.edgy(1, 32) if dice.chance(0.08) else dice.between(1, 3)
    # High classes make sums that do not fit in a byte.
    lowest = (dice.between(0, 255), dice.between(0, 255)) if dice.chance(0.3) else (0, 0)
    row_classes, column_classes = (
        dice.choices(range(low, min(low + tables // 2 + 2, 256)), k=n)
        for low, n in zip(lowest, (len(symbols) // columns, columns), strict=True)
    )
    floor = min(sum(lowest) + dice.between(0, 2), 255) if dice.chance(0.9) else dice.edgy(0, 255)
    choices = rans.table_choices(row_classes, column_classes, floor, tables)
    return rans.context_stream(
        _encode(dice, symbols, width, tables, choices),
        width,
        columns=columns,
        tables=tables,
        floor=floor,
        row_classes=stream(dice, row_classes, 8, classes=True),
        column_classes=stream(dice, column_classes, 8, classes=True),
    )


def _encode(
    dice: Dice, symbols: Sequence[int], width: int, table_count: int, choices: Sequence[int]
) -> rans.Coded:
    # Many lanes and many tokens cost the same however short the stream, so short ones have few.
    lavish = len(symbols) >= 100 or dice.chance(0.1)
    lanes = 1 << dice.between(0, 7 if lavish else 3)
    mantissa = dice.edgy(0, 7) if lavish or width <= 4 else dice.between(0, 2)
    shift, largest = 0 if dice.chance(0.6) else dice.edgy(0, width), max(symbols)
    while rans.split(largest, mantissa, shift)[0] > (255 if lavish else 31):
        shift += 1
    highest = min(rans.split((1 << width) - 1, mantissa, shift)[0], 255 if lavish else 31)

    counts: list[dict[int, int]] = [{} for _ in range(table_count)]
    for (choice, symbol), times in Counter(zip(choices, symbols, strict=True)).items():
        token = rans.split(symbol, mantissa, shift)[0]
        counts[choice][token] = counts[choice].get(token, 0) + times
    finest = dice.pick(12, dice.between(0, 12))
    tables = [_table(dice, weights, highest, finest) for weights in counts]
    return rans.encode(
        symbols, lanes=lanes, mantissa=mantissa, shift=shift, tables=tables, choices=choices
    )


def _table(dice: Dice, weights: dict[int, int], highest: int, finest: int) -> rans.Table:
    """Make a table with at least the tokens of `weights`, and none above `highest`."""
    if not weights or dice.chance(0.2):
        weights.setdefault(dice.edgy(0, highest), 1)
    if dice.chance(0.3):  # A table need not suit its symbols.
        weights = {token: 1 << dice.getrandbits(4) for token in weights}
    coarsest = (len(weights) - 1).bit_length()
    table = rans.fit_table(weights, dice.edgy(coarsest, max(coarsest, finest)))
    unused = dice.between(0, min(table.first, 3)) if dice.chance(0.2) else 0
    return rans.Table(table.resolution, table.first - unused, [*[0] * unused, *table.frequencies])
