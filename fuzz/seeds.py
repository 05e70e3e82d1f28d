"""What fuzzing starts from: the vectors, some generated messages, and a few that both lack."""

from collections.abc import Iterator
from functools import cache

from spec.vectors.run import load

from .forge import blocks, fields, ids, rans, records, streams, tensors
from .generate import Case, generate

MAX_BYTES = 4096
_GENERATED = 800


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
def cases() -> list[Case]:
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
    found = [Case(vector.message, vector.base, state=vector.state) for vector in load(large=False)]
    found += [generate(seed) for seed in range(_GENERATED)]
    return [case for case in found if len(case.message) <= MAX_BYTES] + list(map(Case, made))


def messages() -> Iterator[bytes]:
    return (case.message for case in cases())
