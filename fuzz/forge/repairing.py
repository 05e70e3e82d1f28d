"""Make the framing of a mutated message right again, so that the mutation reaches the parser."""

import re
from collections.abc import Iterable

from . import ids
from .fields import unsigned, varint
from .records import Chain, Record

_TWO_VARINTS = re.compile(rb"([\x80-\xff]*[\x00-\x7f])[\x80-\xff]*[\x00-\x7f]")
_MAX_LENGTH = 2**24 - 1


def repair(data: bytes) -> bytes:
    """Recompute every checksum, link and end offset that the records' lengths lead to.

    A record that runs past the input gets only its link. Bytes after the end record, or too few
    for a header, are kept. A valid message comes back unchanged.
    """
    chain = Chain(data[:6])
    at = 6
    while at + 12 <= len(data):
        length, kind = int.from_bytes(data[at + 8 : at + 11], "little"), data[at + 11]
        body = data[at + 12 : at + 12 + length]
        if len(body) < length:
            checksum = int.from_bytes(data[at + 4 : at + 8], "little")
            chain.add(kind, body, length=length, checksum=checksum)
            return chain.data
        chain.add(kind, _with_offset(body, at) if kind == ids.END else body)
        at += 12 + length
        if kind == ids.END:
            break
    return chain.data + data[at:]


def rechain(preamble: bytes, chain: Iterable[Record]) -> bytes:
    """Frame the records as they are, with whatever end record is among them."""
    framed = (bytes(8) + unsigned([len(body)], 3) + bytes([kind]) + body for kind, body in chain)
    return repair(preamble + b"".join(framed))


def _with_offset(body: bytes, offset: int) -> bytes:
    fields = _TWO_VARINTS.match(body)
    if fields is None:
        return body
    repaired = fields[1] + varint(offset) + body[fields.end() :]
    return repaired if len(repaired) <= _MAX_LENGTH else body
