"""Small tensors are built many to a kernel call. A `Decoder` builds each by itself, in Python."""

import random

import numpy as np
import pytest

import gradwire as gw
from fuzz.forge import fields, ids, records
from fuzz.generate import generate
from gradwire._kernels import LEVELS, simd_level, use_simd
from gradwire.read import decode as decoding
from gradwire.read.batches import build_small


def tensor_records(data):
    """For each tensor, the kind of each record and what follows its number and name."""
    found, at = [], 6
    while at < len(data):
        end = at + 12 + int.from_bytes(data[at + 8 : at + 11], "little")
        kind, body, at = data[at + 11], data[at + 13 : end], end
        if kind == ids.TENSOR:
            assert body[0] == 0
            found.append([(kind, body[1:])])
        elif kind == ids.SEGMENT:
            found[-1].append((kind, body))
    return found


def joined(tensors):
    chain = [
        (kind, fields.varint(number) + b"\0" * (kind == ids.TENSOR) + body)
        for number, own in enumerate(tensors)
        for kind, body in own
    ]
    return records.message(chain, ids.LIST)


def generated(seeds):
    cases = (generate(seed, newest=1) for seed in seeds)
    unnamed = (data for data, base, *_ in cases if base is None and data[5] != ids.MAPPING)
    return [tensor for data in unnamed for tensor in tensor_records(data)]


def encoded(codec, count=24):
    """Streams as an encoder writes them: long enough for several runs, and of unequal lengths."""
    rng = np.random.default_rng(0)
    shapes = [(8 * (1 + n % 3), 768 - 31 * n)[:: 1 - n % 2 * 2] for n in range(count)]
    tensors = [
        (
            rng.normal(size=(rows, 2)) @ rng.normal(size=(2, columns))
            + rng.normal(size=(rows, columns))
        )
        * rng.lognormal(size=columns)
        for rows, columns in shapes
    ]
    return gw.encode([x.astype(np.float32) for x in tensors], codec)


def bits(tensor):
    if isinstance(tensor, gw.Sparse):
        return tensor.shape, bits(tensor.indices), bits(tensor.values)
    return tensor.dtype, tensor.shape, tensor.tobytes()


def one_by_one(data, dense=True):
    return list(gw.Decoder(dense=dense).feed(data).values())


def outcome(read, data):
    try:
        return [bits(tensor) for tensor in read(data)]
    except gw.DecodeError as error:
        return type(error), error.refusal, error.tensor, error.offset


def batched(data, dense=True):
    view = memoryview(data)
    stored = decoding.parse(view, None, "entries")[1]
    return [values is not None for *_, values in build_small(view, stored, dense)]


@pytest.fixture(params=LEVELS)
def level(request):
    before = simd_level()
    use_simd(request.param)
    yield
    use_simd(before)


@pytest.fixture(scope="module")
def tensors():
    return generated(range(700))


CODECS = (
    *("budget(bits=0.5)", "budget(bits=2)", "budget(bits=4)", "lossless", "affine(bits=3)"),
    *("topk(ratio=0.01) + affine(bits=8)", "randk(ratio=0.3) + sign", "lowrank(rank=2)"),
)


@pytest.mark.parametrize("dense", [True, False])
def test_tensors_decode_the_same_in_one_message_as_each_alone(tensors, dense, level):
    alone = [bits(*one_by_one(joined([tensor]), dense)) for tensor in tensors]
    data = joined(tensors)
    assert [bits(tensor) for tensor in gw.decode(data, dense=dense)] == alone
    assert np.mean(batched(data, dense)) > 0.7


@pytest.mark.parametrize("codec", CODECS)
def test_the_kernel_builds_all_that_the_usual_codecs_write(codec, level):
    data = encoded(codec)
    assert all(batched(data))
    # The kernel gives entries only from a lone segment.
    others = [x.sparse and sum(y.segments for y in x.layers) != 1 for x in gw.inspect(data).tensors]
    assert batched(data, dense=False) == [not one for one in others]
    expected = outcome(one_by_one, data)
    assert outcome(gw.decode, data) == expected
    out = [np.full(shape, np.nan, dtype) for dtype, shape, _ in expected]
    assert outcome(lambda data: gw.decode(data, out=out), data) == expected
    total = gw.Accumulator(out)
    total.add(data)
    assert all((x == y).all() for x, y in zip(total.sum(), out, strict=True))


@pytest.mark.parametrize("source", ["generated", *CODECS[:3]])
def test_a_fault_among_many_tensors_is_refused_as_it_is_alone(tensors, source):
    rng = random.Random(0)
    pool = tensors if source == "generated" else tensor_records(encoded(source))
    # Only a batch of some size gets the scratch to decode streams side by side.
    padding = tensor_records(gw.encode(gw.Sparse([0], np.ones(1), 1 << 14), "raw"))
    limits, refusals = gw.Limits(max_bytes=1 << 24), set()
    for _ in range(600 if source == "generated" else 100):
        chosen = rng.sample(pool, 8)
        number = rng.randrange(len(chosen))
        *earlier, (kind, body) = chosen[number]
        body = bytearray(body)
        body[rng.randrange(len(body))] ^= 1 << rng.randrange(8)
        chosen[number] = [*earlier, (kind, bytes(body))]
        data = joined([*chosen, *padding])
        found = outcome(lambda data: gw.decode(data, limits=limits), data)
        expected = outcome(lambda data: gw.Decoder(limits=limits).feed(data).values(), data)
        # A flipped "last" flag can leave both a fault in the values and one in the order.
        if found[1] != "record-order":
            assert found == expected
        refusals.add(found[1] if isinstance(found, tuple) else None)
    assert {"rans-state", "rans-words"} & refusals and len(refusals) > 3


def test_calls_that_overlap_do_not_share_a_buffer():
    first, second = encoded("affine(bits=8)"), encoded("budget(bits=2)")
    expected, view = outcome(gw.decode, first), memoryview(first)
    found = []
    for *_, values in build_small(view, decoding.parse(view, None, "dense")[1], True, copy=False):
        gw.decode(second)
        found.append(bits(values))
    assert found == expected


@pytest.mark.parametrize("dense", [True, False])
def test_results_own_their_memory(dense):
    for tensor in gw.decode(encoded("topk(ratio=0.1)"), dense=dense):
        for array in [tensor] if dense else [tensor.indices, tensor.values]:
            assert array.flags.owndata and array.flags.writeable
