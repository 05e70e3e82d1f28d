"""Whole messages: the version, structure, names, base, state and optional records."""

from collections.abc import Collection
from typing import NamedTuple

from ..forge import ids, records
from ..forge.records import BaseTensor, Record
from .dice import Dice
from .tensors import Drawn, draw_tensor, draw_tie, unrelated_tensor

_CODERS = (ids.NONE, ids.NONE, ids.NONE, ids.RICE, ids.RICE, ids.RANS, ids.RANS, ids.CONTEXTS)
_BYTE_CODERS = {"zstd": ids.ZSTD, "deflate": ids.DEFLATE}
# U+FFFF sorts before U+10000 in UTF-8 and after it in UTF-16, which a base's digest must get right.
_NAME_PARTS = ("w", "b", "layer.0.", "W", "/", " ", "\0", "é", "\ufeff", "\uffff", "\U00010000")
_METADATA = (b"\x80", b"\x81\xa4step\x07", b"\x81\xa1k\x92\xc0\xc3", b"", b"\x01", b"\xc1")


class Case(NamedTuple):
    """A valid message and what its reader holds, in the order that `run.request` takes them."""

    message: bytes
    base: bytes | None = None  # A message that decodes to the base.
    limits: dict[str, int] | None = None
    state: bytes | None = None


def generate(seed: int, without: Collection[str] = (), newest: int = 2) -> Case:
    """Give a valid message of any version up to `newest`.

    `without` names the byte coders to avoid: "zstd", "deflate" or both. About one message in
    eight may use them otherwise. A base or a state is sometimes given to a message that must
    ignore it, and `max_bytes` is sometimes met exactly.
    """
    dice = Dice(seed)
    dice.version = dice.between(1, newest)
    dice.coders = _CODERS
    if dice.chance(0.125):
        dice.coders += 3 * tuple(c for name, c in _BYTE_CODERS.items() if name not in without)
    structure = dice.pick(ids.SINGLE, ids.LIST, ids.MAPPING)
    count = 1 if structure == ids.SINGLE else dice.pick(0, 1, 1, 1, 1, 1, 1, 2, 2, 2, 3)
    if dice.version > 1 and structure != ids.SINGLE:
        count += dice.pick(0, 0, 1, 2)  # Room for ties.
    # Names are drawn for two more tensors, which only the base may hold.
    names = _names(dice, count + 2) if structure == ids.MAPPING else [b""] * (count + 2)
    has_base = dice.chance(0.25 if dice.version == 1 else 0.7)
    has_digest = has_base and (dice.version == 1 or dice.chance(0.25))
    has_state = dice.version > 1 and dice.chance(0.35)
    drawn = _tensors(dice, names[:count], has_base, is_named=has_digest or has_state)

    front: list[Record] = []
    base = state = None
    if has_base or dice.chance(0.02):
        held = _base(dice, structure, names, drawn)
        base = _base_message(dice, structure, held)
        if has_digest:
            front.append((ids.BASE, records.base_digest(held)))
    if has_state or (dice.version > 1 and dice.chance(0.05)):
        state = dice.pick(b"step 7", "é\0".encode(), dice.randbytes(dice.edgy(1, 255)))
        if has_state:
            front.append((ids.STATE, state))
    if dice.chance(0.15):
        front.append((ids.METADATA, dice.pick(*_METADATA, dice.randbytes(dice.between(1, 40)))))
    dice.shuffle(front)
    chain = front + [record for tensor in drawn for record in tensor.records]
    while dice.chance(0.12):
        optional = (dice.edgy(129, 255), dice.randbytes(dice.edgy(0, 20)))
        chain.insert(dice.between(0, len(chain)), optional)
    counted = sum(tensor.counted_bytes for tensor in drawn)
    limits = {"max_bytes": counted} if counted and dice.chance(0.2) else None
    return Case(records.message(chain, structure, dice.version), base, limits, state)


def _names(dice: Dice, count: int) -> list[bytes]:
    names: list[bytes] = []
    while len(names) < count:
        name = "".join(dice.choices(_NAME_PARTS, k=dice.between(0, 3))).encode()
        if dice.chance(0.01):
            name = name.ljust(dice.pick(127, 128, 1024), b"n")
        if name not in names:
            names.append(name)
    return names


def _tensors(dice: Dice, names: list[bytes], has_base: bool, *, is_named: bool) -> list[Drawn]:
    """Unless a record names the base, each based tensor needs checks."""
    drawn: list[Drawn] = []
    for number, name in enumerate(names):
        kept = [earlier for earlier, tensor in enumerate(drawn) if tensor.shared]
        if kept and dice.chance(0.6):
            earlier = dice.pick(*kept)
            drawn.append(draw_tie(dice, number, name, earlier, drawn[earlier]))
            continue
        based = has_base and dice.chance(0.85)
        checked = based and dice.version > 1 and (not is_named or dice.chance(0.7))
        shared = dice.version > 1 and dice.chance(0.5 if number + 1 < len(names) else 0.05)
        drawn.append(draw_tensor(dice, number, name, based=based, checked=checked, shared=shared))
    return drawn


def _base(dice: Dice, structure: int, names: list[bytes], drawn: list[Drawn]) -> list[BaseTensor]:
    held = []
    for name, tensor in zip(names, drawn, strict=False):
        if tensor.base:
            held.append(tensor.base)
        elif structure != ids.MAPPING or dice.chance(0.5):
            held.append(unrelated_tensor(dice, name))
    return held + [unrelated_tensor(dice, name) for name in names[len(drawn) :] if dice.chance(0.2)]


def _base_message(dice: Dice, structure: int, held: list[BaseTensor]) -> bytes:
    if structure == ids.MAPPING:
        held = dice.sample(held, len(held))
    else:  # One tensor counts as a list of one, whichever the message is.
        structure = dice.pick(ids.SINGLE, ids.LIST) if len(held) == 1 else ids.LIST
    return records.verbatim(held, structure, dice.version)
