"""Streams under every coder but rANS (sections 9.1, 9.2 and 9.5)."""

import zlib
from collections.abc import Container, Sequence

from . import ids
from .fields import bit_string, unsigned, varint

_ZSTD_BLOCK_BYTES = 2**17


def packed(symbols: Sequence[int], width: int) -> bytes:
    """Give the bit string of 9.1, which is also what a byte coder's payload expands to."""
    return bytes(symbols) if width == 8 else bit_string([(symbol, width) for symbol in symbols])


def none(symbols: Sequence[int], width: int | None = None) -> bytes:
    width = max(symbols).bit_length() if width is None else width
    return bytes([ids.NONE, width]) + packed(symbols, width)


def rice(symbols: Sequence[int], width: int, shift: int, escaped: Container[int] = ()) -> bytes:
    """`escaped` holds the indices of symbols that take the escape even if they need not."""
    parts = []
    for i, symbol in enumerate(symbols):
        z, low = divmod(symbol, 1 << shift)
        if z >= 24 or i in escaped:
            parts.append((symbol << 24, 24 + width))
        else:
            parts.append(((2 * low + 1) << z, z + 1 + shift))
    return rice_bits(bit_string(parts), width, shift)


def rice_bits(bits: bytes, width: int, shift: int) -> bytes:
    return bytes([ids.RICE, width, shift]) + varint(len(bits)) + bits


def byte_coded(coder: int, width: int, payload: bytes) -> bytes:
    return bytes([coder, width]) + varint(len(payload)) + payload


def plug_in(name: bytes, width: int, payload: bytes) -> bytes:
    return bytes([ids.PLUG_IN, width, len(name)]) + name + varint(len(payload)) + payload


def deflate(symbols: Sequence[int], width: int, level: int = 6) -> bytes:
    return byte_coded(ids.DEFLATE, width, deflate_payload(packed(symbols, width), level))


def deflate_payload(data: bytes, level: int = 6) -> bytes:
    deflater = zlib.compressobj(level, wbits=-15)
    return deflater.compress(data) + deflater.flush()


def zstd(symbols: Sequence[int], width: int, block_bytes: int = _ZSTD_BLOCK_BYTES) -> bytes:
    return byte_coded(ids.ZSTD, width, zstd_payload(packed(symbols, width), block_bytes))


def zstd_payload(
    data: bytes, block_bytes: int = _ZSTD_BLOCK_BYTES, declared: int | None = None
) -> bytes:
    """Give a single-segment frame of raw and run-length blocks, which need no library."""
    declared = len(data) if declared is None else declared
    descriptor, size = (0x20, 1) if declared < 256 else (0xE0, 8)
    frame = b"\x28\xb5\x2f\xfd" + bytes([descriptor]) + unsigned([declared], size)
    for at in range(0, max(len(data), 1), block_bytes):
        block = data[at : at + block_bytes]
        last, run = at + block_bytes >= len(data), len(set(block)) == 1
        frame += unsigned([last | run << 1 | len(block) << 3], 3) + (block[:1] if run else block)
    return frame
