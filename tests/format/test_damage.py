"""Every flipped bit and every cut of a small message of each kind is refused."""

import io
from itertools import pairwise

import numpy as np
import pytest
from samples import BF16, F32, assert_same, each, gradient, normal

import gradwire as gw
from gradwire.format.wire.records import ChainWriter, read_preamble, seal

X = gradient(8, 8)
BASE = X + F32.type(0.01)
CODECS = [
    "topk(k=3) + index(int32)",
    "topk(k=3) + index(int64)",
    "topk(k=9) + cast(dtype=float8) + index(bitmap)",
    "topk(k=9) + affine(bits=4, block=4) + coder(rice)",
    "randk(k=5) + natural",
    "affine(bits=3) + coder(rans)",
    "sign + coder(zstd)",
    "codebook(bits=2) + coder(deflate)",
    "jointsq(ratio=0.05)",
    "dct(tile=4) + topk(k=1, tile=4)",
    "rotate + sign",
    "lowrank(rank=2)",
    "budget(error=0.05)",
]
KINDS = {codec: (X, codec, {}) for codec in CODECS} | {
    "raw": (X[0], "raw", {}),
    "planes": (np.abs(normal(60, BF16)), "lossless", {}),
    "no tensors": ({}, "raw", {}),
    "list": ([np.array(True), np.zeros((0, 2)), np.arange(3, dtype=np.int8)], "raw", {}),
    "mapping with metadata": ({"w": X[0, :2], "é": X[1, :1]}, "raw", {"metadata": {"step": 1}}),
    "difference": (X, "topk(k=2)", {"base": BASE}),
    "kept NaN": (np.array([1, np.nan, 2], F32), "sign", {"nonfinite": "keep"}),
    "segments": (gw.Sparse([1, 1 << 25], X[0, :2], (1 << 26,)), "raw + index(bitmap)", {}),
}


def message(kind):
    tensors, codec, options = KINDS[kind]
    data, reading = gw.encode(tensors, codec, seed=0, **options), {"dense": False}
    reading["base"] = options.get("base")
    gw.decode(data, **reading)
    return data, reading


def refusal(read, data, **options):
    try:
        read(data, **options)
    except gw.DecodeError as error:
        return error
    pytest.fail(f"{data.hex()} was accepted")


@each("kind", KINDS)
def test_every_flipped_bit_is_refused(kind):
    data, options = message(kind)
    for at in range(len(data)):
        for bit in range(8):
            damaged = data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
            error = refusal(gw.decode, damaged, **options)
            # A damaged length must not pass for a message that is still arriving.
            assert isinstance(error, gw.CorruptError) or at in (4, 5)
            assert error.offset <= max(at, 6)
        assert type(refusal(gw.load, io.BytesIO(damaged), **options)) is type(error)
        assert type(refusal(gw.inspect, damaged)) is type(error)


@each("kind", KINDS)
def test_every_cut_is_a_truncation(kind):
    data, options = message(kind)
    for size in range(len(data)):
        for read in gw.decode, gw.verify, lambda cut, **how: gw.load(io.BytesIO(cut), **how):
            error = refusal(read, data[:size], **options)
            assert (type(error), error.offset) == (gw.TruncatedError, size)
    assert refusal(gw.decode, data + data[:1], **options).refusal == "trailing"


def test_a_lost_repeated_swapped_or_foreign_record_is_refused():
    def records(seed):
        data = gw.encode([normal(4, seed=seed + n) for n in range(3)], "raw")
        starts = [0, *(f.offset for f in gw.annotate(data) if f.name == "record link"), len(data)]
        return [data[start:end] for start, end in pairwise(starts)]

    (head, a, b, c, end), foreign = records(0), records(10)[2]
    gw.decode(head + a + b + c + end)
    for body in a + c, a + b + b + c, b + a + c, a + foreign + c:
        assert refusal(gw.decode, head + body + end).refusal == "link"


def test_damage_is_found_before_out_is_written():
    tensors = {"a": normal(10), "b": normal(10)}
    data, out = bytearray(gw.encode(tensors)), {name: np.zeros(10, F32) for name in tensors}
    data[-20] ^= 1
    error = refusal(gw.decode, data, out=out)
    assert f"byte {error.offset}" in str(error)
    assert not any(x.any() for x in out.values())


def resealed(data, field, replacement):
    """The message with the start of its last such field replaced, under valid checksums."""
    fields, changed = gw.annotate(data), bytearray(data)
    at = [one.offset for one in fields if one.name == field][-1]
    changed[at : at + len(replacement)] = replacement
    out = io.BytesIO()
    chain = ChainWriter(out.write, read_preamble(data))
    starts = [one.offset for one in fields if one.name == "record link"]
    for start, end in pairwise([*starts, len(data)]):
        chain.add(seal(data[start + 11], [bytes(changed[start + 12 : end])]))
    return out.getvalue()


@pytest.mark.parametrize(
    ("codec", "field", "values", "rule"),
    [
        ("affine(bits=8)", "scales", F32.type(np.nan), "not-finite"),
        ("codebook(bits=2)", "tables", F32.type(np.inf), "not-finite"),
        ("cast(dtype=bfloat16) + coder(none)", "elements", BF16.type(np.inf), "not-finite"),
        ("lowrank(rank=1)", "scale", F32.type(np.nan), "not-finite"),
        ("budget(error=0.01)", "step and centroids", F32.type(np.inf), "not-finite"),
        ("topk(k=2) + index(int32)", "packed symbols", np.int32([-1, 5]), "positions"),
        ("topk(k=2) + index(int32)", "packed symbols", np.int32([5, 64]), "positions"),
        ("topk(k=2) + index(int64)", "packed symbols", np.int64([5, 5]), "positions"),
    ],
)
def test_a_bad_value_under_valid_checksums_changes_no_sum(codec, field, values, rule):
    good = gw.encode([X, X], {"0": "raw", "1": codec})
    assert resealed(good, field, b"") == good
    total = gw.Accumulator([X, X])
    total.add(good)
    for read in gw.decode, gw.verify, total.add:
        error = refusal(read, resealed(good, field, np.asarray(values).tobytes()))
        assert (type(error), error.refusal, error.tensor) == (gw.CorruptError, rule, 1)
    assert_same(total.mean(), gw.decode(good))
