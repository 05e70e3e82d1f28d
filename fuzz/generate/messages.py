"""Whole messages: the structure, names, base and optional records."""

import math
from collections.abc import Collection

from ..forge import blocks, fields, ids, records, tensors
from ..forge.records import BaseTensor, Record
from .dice import Dice
from .elements import Palette, draw_palette, elements
from .layouts import draw_dtype, draw_layers, draw_shape, draw_transform
from .segments import segments

_CODERS = (ids.NONE, ids.NONE, ids.NONE, ids.RICE, ids.RICE, ids.RANS, ids.RANS, ids.CONTEXTS)
_BYTE_CODERS = {"zstd": ids.ZSTD, "deflate": ids.DEFLATE}
# U+FFFF sorts before U+10000 in UTF-8 and after it in UTF-16, which a base's digest must get right.
_NAME_PARTS = ("w", "b", "layer.0.", "W", "/", " ", "\0", "é", "\ufeff", "\uffff", "\U00010000")
_METADATA = (b"\x80", b"\x81\xa4step\x07", b"\x81\xa1k\x92\xc0\xc3", b"", b"\x01", b"\xc1")
_TRANSFORMED_ELEMENTS = 5000  # Beyond this, the reference decoder's transforms are too slow.


def generate(seed: int, without: Collection[str] = ()) -> tuple[bytes, bytes | None]:
    """Give a valid message, and a message that decodes to its base or else None.

    `without` names the byte coders to avoid: "zstd", "deflate" or both. About one message in
    eight may use them otherwise. A base is sometimes given to a message that must ignore it.
    """
    dice = Dice(seed)
    dice.coders = _CODERS
    if dice.chance(0.125):
        dice.coders += 3 * tuple(c for name, c in _BYTE_CODERS.items() if name not in without)
    structure = dice.pick(ids.SINGLE, ids.LIST, ids.MAPPING)
    count = 1 if structure == ids.SINGLE else dice.pick(0, 1, 1, 1, 1, 1, 1, 2, 2, 2, 3)
    # Names are drawn for two more tensors, which only the base may hold.
    names = _names(dice, count + 2) if structure == ids.MAPPING else [b""] * (count + 2)
    has_base = dice.chance(0.25)

    body: list[Record] = []
    held: list[BaseTensor] = []
    for number, name in enumerate(names[:count]):
        palette = draw_palette(dice, draw_dtype(dice))
        shape = draw_shape(dice, palette.dtype)
        based = has_base and dice.chance(0.85)
        if based:
            held.append(_base_tensor(dice, name, palette, shape))
        elif has_base and (structure != ids.MAPPING or dice.chance(0.5)):
            held.append(_unrelated_tensor(dice, name))
        body += _tensor(dice, number, name, palette, shape, based)

    front: list[Record] = []
    base = None
    if has_base or dice.chance(0.02):
        held += [_unrelated_tensor(dice, name) for name in names[count:] if dice.chance(0.2)]
        base = _base_message(dice, structure, held)
    if has_base:
        front.append((ids.BASE, records.base_digest(held)))
    if dice.chance(0.15):
        metadata = dice.pick(*_METADATA, dice.randbytes(dice.between(1, 40)))
        front.insert(dice.between(0, len(front)), (ids.METADATA, metadata))
    chain = front + body
    while dice.chance(0.12):
        optional = (dice.edgy(129, 255), dice.randbytes(dice.edgy(0, 20)))
        chain.insert(dice.between(0, len(chain)), optional)
    return records.message(chain, structure), base


def _names(dice: Dice, count: int) -> list[bytes]:
    names: list[bytes] = []
    while len(names) < count:
        name = "".join(dice.choices(_NAME_PARTS, k=dice.between(0, 3))).encode()
        if dice.chance(0.01):
            name = name.ljust(dice.pick(127, 128, 1024), b"n")
        if name not in names:
            names.append(name)
    return names


def _tensor(
    dice: Dice, number: int, name: bytes, palette: Palette, shape: list[int], based: bool
) -> list[Record]:
    d = math.prod(shape)
    layers = draw_layers(dice, palette.dtype, d, based)
    transformed = ids.ADD in layers and d <= _TRANSFORMED_ELEMENTS and dice.chance(0.2)
    sparse = not based and not transformed and dice.chance(0.25)
    first, *rest = segments(dice, palette, layers, d, sparse) if layers else [b""]
    body = tensors.tensor(
        palette.dtype,
        shape,
        layers,
        first,
        number=number,
        name=name,
        sparse=sparse,
        based=based,
        transform=draw_transform(dice, shape) if transformed else b"",
    )
    later = [(ids.SEGMENT, tensors.later_segment(number, segment)) for segment in rest]
    return [(ids.TENSOR, body), *later]


def _base_tensor(dice: Dice, name: bytes, palette: Palette, shape: list[int]) -> BaseTensor:
    d = math.prod(shape)
    patterns = elements(dice, palette, d) if d else []
    return name, palette.dtype, shape, fields.unsigned(patterns, ids.ELEMENT_BYTES[palette.dtype])


def _unrelated_tensor(dice: Dice, name: bytes) -> BaseTensor:
    palette = draw_palette(dice, draw_dtype(dice))
    return _base_tensor(dice, name, palette, draw_shape(dice, palette.dtype, small=True))


def _base_message(dice: Dice, structure: int, held: list[BaseTensor]) -> bytes:
    """Store the base verbatim, so that its digest is known without a decoder."""
    if structure == ids.MAPPING:
        held = dice.sample(held, len(held))
    else:  # One tensor counts as a list of one, whichever the message is.
        structure = dice.pick(ids.SINGLE, ids.LIST) if len(held) == 1 else ids.LIST
    chain = []
    for number, (name, dtype, shape, data) in enumerate(held):
        layers = [ids.REPLACE] if data else []
        segment = tensors.segment(blocks.raw(dtype, data)) if data else b""
        body = tensors.tensor(dtype, shape, layers, segment, number=number, name=name)
        chain.append((ids.TENSOR, body))
    return records.message(chain, structure)
