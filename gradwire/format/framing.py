"""Putting tensors' segments into records, and records into a message."""

from collections.abc import Callable
from typing import Any

from ..tensors.dtypes import Buffer
from ..tensors.structure import Key
from .header import Header
from .segment import EncodedSegment
from .wire import records
from .wire.fields import varint
from .wire.records import ChainWriter, Preamble, Unlinked, seal


def tensor_record(
    header: Header, number: int, name: bytes, first: EncodedSegment | None = None, last: bool = True
) -> Unlinked:
    """A tensor's header, with its first segment if it has any."""
    return seal(
        records.TENSOR, [header.write(number, name), *(first.finished(last) if first else ())]
    )


def segment_record(number: int, segment: EncodedSegment, last: bool) -> Unlinked:
    return seal(records.SEGMENT, [varint(number), *segment.finished(last)])


def stored_size(header: Header, number: int, key: Key, segments: list[EncodedSegment]) -> int:
    """The bytes of a tensor's records."""
    further = max(len(segments) - 1, 0) * (records.HEADER_BYTES + len(varint(number)))
    name = key.encode() if isinstance(key, str) else b""
    bodies = len(header.write(number, name)) + sum(segment.size for segment in segments)
    return records.HEADER_BYTES + further + bodies


def start_message(
    write: Callable[[Buffer], Any], preamble: Preamble, metadata: bytes | None, digest: bytes | None
) -> ChainWriter:
    chain = ChainWriter(write, preamble)
    for kind, body in (records.METADATA, metadata), (records.BASE, digest):
        if body is not None:
            chain.add(seal(kind, [body]))
    return chain
