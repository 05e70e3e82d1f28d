"""The fields of a record's body. Each read names its field, for errors and for annotated dumps."""

from typing import TypeVar

from ...errors import DecodeError
from .limits import Limits
from .refusals import refuse

T = TypeVar("T")

FIRST_VERSION = 1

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

    def u64(self, field: str) -> int:
        return int.from_bytes(self.take(8, field), "little")

    def id_of(self, table: "tuple[T, ...]", field: str, refusal: str) -> T:
        """The entry of a registry that the next byte names."""
        id = self.u8(field)
        if id >= len(table):
            raise self.unassigned(refusal, field, id, self.origin + self.at - 1)
        return table[id]

    def finish(self) -> None:
        if self.at != len(self.body):
            left = len(self.body) - self.at
            raise refuse("body-long", f"a record has {left} bytes left over", self.origin + self.at)

    def unassigned(self, refusal: str, field: str, id: int, at: int | None = None) -> DecodeError:
        return unassigned(refusal, field, id, self.version, at)

    def _short(self, field: str) -> DecodeError:
        return refuse("body-short", f"the {field} runs past its record", self.origin + self.at)


def unassigned(refusal: str, field: str, id: int, version: int, at: int | None) -> DecodeError:
    why = f"{field} {id} is not part of format {version}; a newer gradwire may read it"
    return refuse(refusal, why, at)
