"""The records of one tensor, and the base tensor that it needs."""

import math
from dataclasses import dataclass
from typing import Any

from ..forge import checks, fields, ids, tensors
from ..forge.records import BaseTensor, Record
from .dice import Dice
from .elements import Palette, draw_palette, elements
from .layouts import draw_dtype, draw_layers, draw_part_order, draw_shape, draw_transform
from .patches import patch_segments
from .segments import segments

_TRANSFORMED_ELEMENTS = 5000  # Beyond this, the reference decoder's transforms are too slow.


@dataclass(frozen=True)
class Drawn:
    records: list[Record]
    palette: Palette
    shape: list[int]
    base: BaseTensor | None  # If it is based.
    counted_bytes: int  # Against `max_bytes`.
    checked: bool = False
    shared: bool = False


def draw_tensor(
    dice: Dice, number: int, name: bytes, *, based: bool, checked: bool, shared: bool
) -> Drawn:
    palette = draw_palette(dice, draw_dtype(dice, checked=checked))
    size = ids.ELEMENT_BYTES[palette.dtype]
    shape = draw_shape(dice, palette.dtype)
    if checked and dice.chance(0.06):  # On either side of the 1,024 words of a check's block.
        shape = [4096 // size * dice.between(1, 3) + dice.pick(-1, 0, 1, dice.between(2, 300))]
    d = math.prod(shape)
    before = elements(dice, palette, d) if based and d else []
    held = fields.unsigned(before, size)

    declared: dict[str, Any] = {"number": number, "name": name, "based": based, "shared": shared}
    if checked:
        order = declared["part_order"] = draw_part_order(dice, d)
        declared["base_checks"] = checks.of_parts(held, size, order)
    elif dice.version > 1 and dice.chance(0.05):
        declared["extended"] = True
    if checked and d and dice.chance(0.7):
        can_offset = palette.dtype not in (ids.BOOL, ids.COMPLEX128)
        layers = [ids.OFFSET if can_offset and dice.chance(0.65) else ids.REPLACE]
        written, after = patch_segments(dice, palette, layers[0], order, before)
        declared["result_checks"] = checks.of_parts(fields.unsigned(after, size), size, order)
    else:
        layers = draw_layers(dice, palette.dtype, d, based)
        if ids.ADD in layers and d <= _TRANSFORMED_ELEMENTS and dice.chance(0.2):
            declared["transform"] = draw_transform(dice, shape)
        sparse = declared["sparse"] = not (based or "transform" in declared) and dice.chance(0.25)
        written = segments(dice, palette, layers, d, sparse) if layers else [b""]

    records = [(ids.TENSOR, tensors.tensor(palette.dtype, shape, layers, written[0], **declared))]
    records += [(ids.SEGMENT, tensors.later_segment(number, segment)) for segment in written[1:]]
    counted = d * size + shared * sum(len(body) for _, body in records)
    base = (name, palette.dtype, shape, held) if based else None
    return Drawn(records, palette, shape, base, counted, checked, shared)


def draw_tie(dice: Dice, number: int, name: bytes, earlier: int, to: Drawn) -> Drawn:
    body = tensors.tensor(to.palette.dtype, to.shape, number=number, name=name, earlier=earlier)
    base = None
    if to.base:  # Only checks bind a tie's own base to the earlier tensor's elements.
        base = (name, *to.base[1:]) if to.checked else _held(dice, name, to.palette, to.shape)
    return Drawn([(ids.TENSOR, body)], to.palette, to.shape, base, to.counted_bytes)


def unrelated_tensor(dice: Dice, name: bytes) -> BaseTensor:
    palette = draw_palette(dice, draw_dtype(dice))
    return _held(dice, name, palette, draw_shape(dice, palette.dtype, small=True))


def _held(dice: Dice, name: bytes, palette: Palette, shape: list[int]) -> BaseTensor:
    d = math.prod(shape)
    patterns = elements(dice, palette, d) if d else []
    return name, palette.dtype, shape, fields.unsigned(patterns, ids.ELEMENT_BYTES[palette.dtype])
