"""What fuzzing starts from: the vectors, some generated messages, and a few that both lack."""

import re
from collections.abc import Iterator
from functools import cache

from spec.vectors.run import load

from .forge import blocks, fields, ids, rans, records, streams, tensors
from .generate import generate

MAX_BYTES = 4096
_GENERATED = 400
# The length and kind of a base record, and its digest.
_BASE_RECORD = re.compile(rb"\x20\x00\x00\x04(.{32})", re.DOTALL)


def _threaded(layers: list[int]) -> bytes:
    """A short message with segments long enough, and many enough, to go to threads."""
    count, parts = 1 << 14, 6
    block = blocks.affine(fields.reals([0.5]), -3, streams.none([0] * count))
    first, *rest = [
        tensors.segment(
            block,
            ids.AFFINE,
            extent=(part * count, count),
            layer=layer,
            last=(layer, part) == (len(layers) - 1, parts - 1),
        )
        for layer in range(len(layers))
        for part in range(parts)
    ]
    body = tensors.tensor(ids.FLOAT16, [parts * count], layers, first)
    later = [(ids.SEGMENT, tensors.later_segment(0, segment)) for segment in rest]
    return records.message([(ids.TENSOR, body), *later])


def _stored(stream: bytes, count: int, number: int = 0) -> records.Record:
    segment = tensors.segment(blocks.raw_planes(ids.UINT8, [stream]))
    return ids.TENSOR, tensors.tensor(ids.UINT8, [count], [ids.REPLACE], segment, number=number)


def _list_of(*contents: bytes) -> bytes:
    held = [_stored(streams.none(data, 8), len(data), n) for n, data in enumerate(contents)]
    return records.message(held, ids.LIST)


@cache
def cases() -> list[tuple[bytes, bytes | None]]:
    """Each message, with the message that holds its base."""
    skewed = [n % 61 == 0 for n in range(9000)]
    made = [
        _threaded([ids.ADD]),
        _threaded([ids.ADD, ids.ADD]),
        _list_of(b"a", _list_of(b"a", b"b", b"c"), b"d", b"e"),
        _list_of(*(bytes([n]) for n in range(12))),
        records.message([_stored(streams.plug_in(b"verbatim", 8, b"abc"), 3)]),
        # Long enough to pass from one of the rANS kernel's chunks to the next.
        *(
            records.message([_stored(rans.stream(rans.encode(skewed, lanes=lanes), 1), 9000)])
            for lanes in (1, 8, 32, 128)
        ),
    ]
    found = [(vector.message, vector.base) for vector in load()]
    found += [generate(seed) for seed in range(_GENERATED)]
    return [case for case in found if len(case[0]) <= MAX_BYTES] + [(data, None) for data in made]


def messages() -> Iterator[bytes]:
    return (message for message, _ in cases())


@cache
def _bases() -> dict[bytes, bytes]:
    found = ((_BASE_RECORD.search(message), base) for message, base in cases())
    return {match[1]: base for match, base in found if match and base}


def base_for(message: bytes) -> bytes | None:
    """A mutant cannot find a SHA-256 by chance, so it gets the base of its seed."""
    match = _BASE_RECORD.search(message)
    return _bases().get(match[1]) if match else None
