"""What the reader of a mutant holds. An input is only a message, so this must follow from it."""

import math
from collections.abc import Hashable
from functools import cache, lru_cache

from .forge import fields, ids, records
from .forge.reading import declarations, split
from .generate import Case
from .generate.dice import Dice
from .generate.elements import draw_palette, elements
from .seeds import cases

MOST_BYTES = 1 << 14  # Of a tensor that is made up.


def case_for(message: bytes) -> Case:
    """A mutant cannot find a digest or a check by chance, so it gets the base of its seed.

    If it no longer asks for any seed's base, it gets one that is made up to fit its tensors.
    """
    chain = split(message)
    state = next((body for kind, body in chain if kind == ids.STATE and 0 < len(body) < 256), None)
    base, tensors = seed_base(message), declarations(chain)
    if base is None and any(tensor.based for tensor in tensors):
        asked = tuple((tensor.name, tensor.dtype, tensor.shape) for tensor in tensors)
        base = _made_up(message[5] == ids.MAPPING, asked)
    return Case(message, base, state=state)


def seed_base(message: bytes) -> bytes | None:
    return _seed_bases().get(_key(message))


@lru_cache(1024)
def made_up_elements(dtype: int, shape: tuple[int, ...]) -> bytes | None:
    """The same each time, or None if no message of a fair size could hold them."""
    if dtype >= len(ids.ELEMENT_BYTES) or len(shape) > 32:
        return None
    size, d = ids.ELEMENT_BYTES[dtype], math.prod(shape)
    if size * math.prod(filter(None, shape)) > MOST_BYTES:
        return None
    dice = Dice(dtype << 16 | d)
    return fields.unsigned(elements(dice, draw_palette(dice, dtype), d) if d else [], size)


@cache
def _seed_bases() -> dict[Hashable, bytes]:
    found: dict[Hashable, bytes] = {}
    # The good vectors come first, and a bad one may ask for the same base and be given another.
    for case in cases():
        if case.base and (key := _key(case.message)):
            found.setdefault(key, case.base)
    return found


def _key(message: bytes) -> Hashable:
    chain = split(message)
    if digest := next((body for kind, body in chain if kind == ids.BASE), None):
        return digest
    based = [(n, t) for n, t in enumerate(declarations(chain)) if t.based]
    asked = tuple((n, t.name, t.dtype, t.shape, t.part_order, t.base_checks) for n, t in based)
    return asked and (message[5] == ids.MAPPING, asked)


@lru_cache(1024)
def _made_up(is_mapping: bool, asked: tuple[tuple[bytes, int, tuple[int, ...]], ...]) -> bytes:
    held = {}
    for number, (name, dtype, shape) in enumerate(asked):
        data = made_up_elements(dtype, shape)
        tensor = (ids.UINT8, (0,), b"") if data is None else (dtype, shape, data)
        if not is_mapping:
            held[number] = (b"", *tensor)
        elif len(name) <= 1024 and name.decode(errors="ignore").encode() == name:
            held[name] = (name, *tensor)
    return records.verbatim(held.values(), ids.MAPPING if is_mapping else ids.LIST, version=2)
