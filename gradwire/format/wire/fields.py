"""The fields of a record's body. Each read names its field, for errors and for annotated dumps."""

from collections.abc import Iterator
from typing import TypeVar

from ...errors import DecodeError
from .limits import Limits
from .refusals import refuse

T = TypeVar("T")

FIRST_VERSION = 1

# What each `parse` of a segment gives: its checked fields, with every run of bytes as a place in
# the record's body. They are plain integers so that they cost little, and a kernel can take them
# as they are (`_kernels/c/parsed.h`). Each `load` takes the same integers, and makes an object.
Fields = tuple[int, ...]


def load_bytes(fields: Iterator[int], body: memoryview) -> memoryview:
    """The run of bytes whose start and end come next."""
    return body[next(fields) : next(fields)]


_ONE_BYTE = [bytes([value]) for value in range(128)]


def varint(value: int) -> bytes:
    if value < 0x80:
        return _ONE_BYTE[value]
    if value < 0x4000:
        return (value & 0x7F | 0x80 | value >> 7 << 8).to_bytes(2, "little")
    if value < 0x200000:
        spread = value & 0x7F | (value & 0x3F80) << 1 | value >> 14 << 16
        return (spread | 0x8080).to_bytes(3, "little")
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


class Cursor:
    """A reader of one record's body, which lies at offset `origin` of a message of `version`."""

    __slots__ = ("at", "body", "limits", "origin", "version")

    def __init__(
        self, body: memoryview, origin: int, limits: Limits, version: int = FIRST_VERSION
    ) -> None:
        self.body = body
        self.at = 0
        self.origin = origin
        self.limits = limits
        self.version = version

    def u8(self, field: str) -> int:
        try:
            value = self.body[self.at]
        except IndexError:
            raise self._short(field) from None
        self.at += 1
        return value

    def varint(self, field: str) -> int:
        body, at = self.body, self.at
        try:
            value = body[at]
            if value < 0x80:
                self.at = at + 1
                return value
            if 0 < (byte := body[at + 1]) < 0x80:
                self.at = at + 2
                return value & 0x7F | byte << 7
            value &= 0x7F
            for shift in (7, 14, 21, 28, 35, 42, 49, 56, 63):
                at += 1
                byte = body[at]
                value |= (byte & 0x7F) << shift
                if byte < 0x80:
                    if not byte or value >> 64:
                        break
                    self.at = at + 1
                    return value
        except IndexError:
            raise self._short(field) from None
        why = f"the {field} is not a shortest 64-bit varint"
        raise refuse("varint", why, self.origin + self.at)

    def take(self, size: int, field: str) -> memoryview:
        at = self.at
        piece = self.body[at : at + size]
        if len(piece) != size:
            raise self._short(field)
        self.at = at + size
        return piece

    def skip(self, size: int, field: str) -> int:
        """Like `take`, but gives where the bytes start. They end at `at`."""
        at = self.at
        if at + size > len(self.body):
            raise self._short(field)
        self.at = at + size
        return at

    def u64(self, field: str) -> int:
        return int.from_bytes(self.take(8, field), "little")

    def id_of(self, table: "tuple[T, ...]", field: str, refusal: str) -> T:
        """The entry of a registry that the next byte names."""
        id = self.u8(field)
        if id >= len(table):
            raise self.unknown_id(refusal, field, id)
        return table[id]

    def finish(self) -> None:
        if self.at != len(self.body):
            left = len(self.body) - self.at
            raise refuse("body-long", f"a record has {left} bytes left over", self.origin + self.at)

    def unassigned(self, refusal: str, field: str, id: int, at: int | None = None) -> DecodeError:
        return unassigned(refusal, field, id, self.version, at)

    def unknown_id(self, refusal: str, field: str, id: int) -> DecodeError:
        """For the byte just read."""
        return self.unassigned(refusal, field, id, self.origin + self.at - 1)

    def _short(self, field: str) -> DecodeError:
        return refuse("body-short", f"the {field} runs past its record", self.origin + self.at)


def unassigned(refusal: str, field: str, id: int, version: int, at: int | None) -> DecodeError:
    why = f"{field} {id} is not part of format {version}; a newer gradwire may read it"
    return refuse(refusal, why, at)
