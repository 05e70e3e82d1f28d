"""The preamble and the chain of records (sections 3 and 4)."""

import hashlib
import struct
from collections.abc import Iterable, Sequence

from . import blocks, ids, tensors
from .fields import crc32c, unsigned, varint

Record = tuple[int, bytes]  # Kind and body.
BaseTensor = tuple[bytes, int, Sequence[int], bytes]  # Name, dtype id, shape and elements.


def preamble(structure: int, version: int = 1, magic: bytes = b"\x89GWF") -> bytes:
    return magic + bytes([version, structure])


class Chain:
    """A message under construction. `data` holds what has been written."""

    def __init__(self, start: bytes) -> None:
        self.data = start
        self._link = crc32c(start)
        self._tensors = 0

    def add(
        self,
        kind: int,
        body: bytes,
        *,
        length: int | None = None,
        checksum: int | None = None,
        link: int | None = None,
    ) -> None:
        """Append a record. Later fields and records agree with any field that is given."""
        tail = unsigned([len(body) if length is None else length], 3) + bytes([kind])
        tail = struct.pack("<I", crc32c(tail + body) if checksum is None else checksum) + tail
        if link is None:
            link = crc32c(struct.pack("<QI", len(self.data), self._link) + tail)
        self.data += struct.pack("<I", link) + tail + body
        self._link = link
        self._tensors += kind == ids.TENSOR

    def end(self, *, tensors: int | None = None, offset: int | None = None) -> bytes:
        """Append the end record and give the message."""
        tensors = self._tensors if tensors is None else tensors
        self.add(ids.END, varint(tensors) + varint(len(self.data) if offset is None else offset))
        return self.data


def message(records: Iterable[Record], structure: int = ids.SINGLE, version: int = 1) -> bytes:
    """Chain the records between a preamble and an end record."""
    chain = Chain(preamble(structure, version))
    for kind, body in records:
        chain.add(kind, body)
    return chain.end()


def verbatim(held: Iterable[BaseTensor], structure: int, version: int = 1) -> bytes:
    """Store tensors as they are, so that what the message holds is known without a decoder."""
    chain = []
    for number, (name, dtype, shape, data) in enumerate(held):
        layers = [ids.REPLACE] if data else []
        segment = tensors.segment(blocks.raw(dtype, data)) if data else b""
        body = tensors.tensor(dtype, shape, layers, segment, number=number, name=name)
        chain.append((ids.TENSOR, body))
    return message(chain, structure, version)


def base_digest(held: Iterable[BaseTensor]) -> bytes:
    """Give the body of a base record. The sort is stable, so a list keeps its order."""
    digest = hashlib.sha256()
    for name, dtype, shape, elements in sorted(held, key=lambda tensor: tensor[0]):
        digest.update(unsigned([len(name)], 8) + name + bytes([dtype, len(shape)]))
        digest.update(unsigned(shape, 8) + elements)
    return digest.digest()
