"""Putting tensors' segments into records, and records into a message."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ..dtypes import Buffer
from ..errors import CodecError
from ..pool import run_in_order
from ..wire import records
from ..wire.fields import varint
from ..wire.records import ChainWriter, Unlinked, seal
from .header import Header, Key
from .segment import Segment, marked_last


def tensor_records(
    header: Header,
    number: int,
    name: bytes,
    makers: Sequence[Callable[[], Segment]],
    coder: str,
    threads: int,
    made: list[Segment] | None = None,
) -> Iterator[Unlinked]:
    """A tensor's records in order. Its segments are added to `made`, if that is given."""
    if not makers:
        yield seal(records.TENSOR, [header.write(number, name)])
        return

    def record(place: int) -> tuple[Segment | None, Unlinked]:
        segment = makers[place]()
        parts = segment.written or segment.write(header.size, coder)
        if place == len(makers) - 1:
            parts = marked_last(parts)
        start = varint(number) if place else header.write(number, name)
        if sum(map(len, parts)) + len(start) > records.MAX_LENGTH:
            raise CodecError(f"under coder({coder}) a segment outgrows the 16 MiB of a record")
        kept = None if made is None else segment
        return kept, seal(records.SEGMENT if place else records.TENSOR, [start, *parts])

    places = range(len(makers))
    if threads == 1 or len(makers) == 1:
        results: Iterator[tuple[Segment | None, Unlinked]] = map(record, places)
    else:
        results = run_in_order([partial(record, place) for place in places], threads)
    for segment, unlinked in results:
        if made is not None and segment:
            made.append(segment)
        yield unlinked


def stored_size(header: Header, number: int, key: Key, segments: list[Segment]) -> int:
    """The bytes of the records that `tensor_records` gives for segments that are `written`."""
    further = max(len(segments) - 1, 0) * (records.HEADER_BYTES + len(varint(number)))
    bodies = sum(len(part) for segment in segments for part in segment.written or ())
    name = key.encode() if isinstance(key, str) else b""
    return records.HEADER_BYTES + len(header.write(number, name)) + further + bodies


def start_message(
    write: Callable[[Buffer], Any], structure: int, metadata: bytes | None, digest: bytes | None
) -> ChainWriter:
    chain = ChainWriter(write, structure)
    for kind, body in (records.METADATA, metadata), (records.BASE, digest):
        if body is not None:
            chain.add(seal(kind, [body]))
    return chain
