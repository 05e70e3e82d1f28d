"""Integers, reals, bit strings and checksums (section 2)."""

import struct
from collections.abc import Iterable, Sequence


def unsigned(values: Iterable[int], size: int) -> bytes:
    """Write little-endian integers of `size` bytes each."""
    return b"".join([value.to_bytes(size, "little") for value in values])


def varint(value: int) -> bytes:
    """Write the shortest form. A value of 2^64 or more gives an invalid field."""
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def zigzag(value: int) -> int:
    return 2 * value if value >= 0 else -2 * value - 1


def unzigzag(value: int) -> int:
    return ~(value >> 1) if value & 1 else value >> 1


def reals(values: Sequence[float], size: int = 4) -> bytes:
    """Write float32 values, or float64 ones if `size` is 8."""
    return struct.pack(f"<{len(values)}{'d' if size == 8 else 'f'}", *values)


def bit_string(parts: Iterable[tuple[int, int]]) -> bytes:
    """Pack (value, width) pairs and pad with zeros. Each value must fit its width."""
    out = bytearray()
    pending = held = 0
    for value, width in parts:
        pending |= value << held
        held += width
        # Flushing keeps `pending` short, and so the whole linear in time.
        while held >= 256:
            out += (pending & (1 << 256) - 1).to_bytes(32, "little")
            pending >>= 256
            held -= 256
    return bytes(out) + pending.to_bytes((held + 7) // 8, "little")


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (crc & 1) * 0x82F63B78
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _CRC_TABLE[crc & 0xFF ^ byte]
    return crc ^ 0xFFFFFFFF
