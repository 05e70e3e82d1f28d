"""Sections 3 and 4: the preamble and the chain of records."""

import struct
from collections.abc import Iterator

from .crc import crc32c
from .limits import Limits
from .model import MAPPING
from .refusals import require

MAGIC = b"\x89GWF"
PREAMBLE_BYTES = 6
HEADER_BYTES = 12
TENSOR, SEGMENT, END, BASE, STATE, METADATA = 1, 2, 3, 4, 5, 128


def read_preamble(data: bytes) -> tuple[int, int]:
    """Give the version and structure. A short input is only truncated if its bytes are right."""
    require(MAGIC.startswith(data[:4]), "magic")
    require(len(data) > 4, "truncated")
    require(data[4] in (1, 2), "version")
    require(len(data) > 5, "truncated")
    require(data[5] <= MAPPING, "structure")
    return data[4], data[5]


def read_records(data: bytes, version: int, limits: Limits) -> Iterator[tuple[int, int, bytes]]:
    """Yield the offset, kind and body of each checked record, up to the end record."""
    offset = PREAMBLE_BYTES
    previous = crc32c(data[:PREAMBLE_BYTES])
    while True:
        header = data[offset : offset + HEADER_BYTES]
        require(len(header) == HEADER_BYTES, "truncated")
        link, checksum = struct.unpack("<II", header[:8])
        require(link == crc32c(struct.pack("<QI", offset, previous) + header[4:]), "link")

        length = int.from_bytes(header[8:11], "little")
        require(length <= limits.max_record_bytes, "limit-record")
        end = offset + HEADER_BYTES + length
        require(end <= len(data), "truncated")
        body = data[offset + HEADER_BYTES : end]
        require(checksum == crc32c(header[8:] + body), "checksum")

        kind = header[11]
        require(
            TENSOR <= kind <= (STATE if version >= 2 else BASE) or kind >= METADATA, "record-kind"
        )
        yield offset, kind, body
        if kind == END:
            require(end == len(data), "trailing")
            return
        offset, previous = end, link
