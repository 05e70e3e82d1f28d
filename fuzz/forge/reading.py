"""Just enough reading of a message, valid or not, to mutate it and to find it a base."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from io import BytesIO

from . import checks, ids
from .records import Record


@dataclass(frozen=True)
class Declared:
    """What a tensor record says. A tie has the earlier tensor's fields from `based` on."""

    record: int  # Its place in the chain.
    name: bytes
    dtype: int
    shape: tuple[int, ...]
    tied: bool = False
    based: bool = False
    layers: bytes = b""
    patch: bool = False
    part_order: int = 0
    checks_at: int = 0  # In the body.
    base_checks: bytes = b""


def split(data: bytes) -> list[Record]:
    """Follow the records' lengths, and check nothing."""
    found, at = [], 6
    while at + 12 <= len(data):
        length = int.from_bytes(data[at + 8 : at + 11], "little")
        found.append((data[at + 11], data[at + 12 : at + 12 + length]))
        at += 12 + length
    return found


def declarations(chain: Iterable[Record]) -> list[Declared]:
    """Give those of the tensors before the first whose record cannot be followed."""
    found: list[Declared] = []
    with suppress(IndexError):
        for record, (kind, body) in enumerate(chain):
            if kind == ids.TENSOR:
                found.append(_declared(record, BytesIO(body), found))
    return found


def _declared(record: int, body: BytesIO, earlier: list[Declared]) -> Declared:
    _varint(body)
    name = _take(body, _varint(body))
    dtype, rank = _take(body, 2)
    shape = tuple(_varint(body) for _ in range(rank))
    (flags,) = _take(body, 1)
    (extension,) = _take(body, 1) if flags & 8 else (0,)
    if extension & 4:
        return replace(earlier[_varint(body)], record=record, name=name, tied=True)
    layers = _take(body, flags >> 4)
    if flags & 4 and _take(body, 1)[0] == ids.ROTATE:
        _take(body, 9)
    elif flags & 4:
        _varint(body)
    order, at = extension >> 4 & 7, body.tell()
    parts = -(-math.prod(shape) // checks.part_elements(order)) if extension & 3 else 0
    return Declared(
        *(record, name, dtype, shape),
        based=bool(flags & 2),
        layers=layers,
        patch=extension & 3 == 2,
        part_order=order,
        checks_at=at,
        base_checks=_take(body, 4 * parts),
    )


def _take(body: BytesIO, size: int) -> bytes:
    if size > len(body.getbuffer()) - body.tell():
        raise IndexError("the body is too short")
    return body.read(size)


def _varint(body: BytesIO) -> int:
    value = shift = 0
    while (byte := _take(body, 1)[0]) & 0x80:
        value |= (byte & 0x7F) << shift
        shift += 7
    return value | byte << shift
