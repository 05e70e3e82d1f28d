"""Putting tensors' segments into records, and records into a message."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from ..tensors.dtypes import Buffer
from ..tensors.structure import Key
from ..threads import run_in_order
from .header import Header
from .segment import Segment, marked_last
from .wire import records
from .wire.fields import varint
from .wire.records import ChainWriter, Preamble, Unlinked, seal


def tensor_records(
    header: Header,
    number: int,
    name: bytes,
    makers: Sequence[Callable[[], Segment]],
    coder: str,
    threads: int,
    made: dict[int, Segment] | None = None,
) -> Iterable[Unlinked]:
    """A tensor's records in order. Its segments go in `made` by place, if that is given."""
    if not makers:
        return [seal(records.TENSOR, [header.write(number, name)])]

    def record(place: int) -> Unlinked:
        segment = makers[place]()
        parts = segment.written or segment.write(header.size, coder)
        if place == len(makers) - 1:
            parts = marked_last(parts)
        if made is not None:
            made[place] = segment
        start = varint(number) if place else header.write(number, name)
        return seal(records.SEGMENT if place else records.TENSOR, [start, *parts])

    if len(makers) == 1:
        return [record(0)]
    return run_in_order([partial(record, place) for place in range(len(makers))], threads)


def stored_size(header: Header, number: int, key: Key, segments: list[Segment]) -> int:
    """The bytes of the records that `tensor_records` gives for segments that are `written`."""
    further = max(len(segments) - 1, 0) * (records.HEADER_BYTES + len(varint(number)))
    bodies = sum(len(part) for segment in segments for part in segment.written or ())
    name = key.encode() if isinstance(key, str) else b""
    return records.HEADER_BYTES + len(header.write(number, name)) + further + bodies


def start_message(
    write: Callable[[Buffer], Any], preamble: Preamble, metadata: bytes | None, digest: bytes | None
) -> ChainWriter:
    chain = ChainWriter(write, preamble)
    for kind, body in (records.METADATA, metadata), (records.BASE, digest):
        if body is not None:
            chain.add(seal(kind, [body]))
    return chain
