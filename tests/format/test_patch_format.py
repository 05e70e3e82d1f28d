"""Exact patches in format 2: every dtype, density and way of reading gives the sender's bits."""

import io
from collections import UserDict

import numpy as np
import pytest
from samples import BF16, CODERS, DTYPES, F32, INDEX_ENCODINGS, any_bits, assert_same, each, normal
from weights import bits, copied, model, stepped

import gradwire as gw
from gradwire import _kernels
from spec import reference

NEW_DTYPES = [
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2", "float4_e2m1fn"),
    *("float6_e2m3fn", "float6_e3m2fn", "int4", "uint4", "complex32"),
    *("bits8", "bits16", "bits1x8", "bits2x4", "bits4x2"),
]
ALL_DTYPES = DTYPES + [gw.numpy_dtype(name) for name in NEW_DTYPES]
MODES = [{"version": 2}, {"follows": "step 7"}]


def read_every_way(data, old, new, follows=None):
    options = {"base": old, "follows": follows}
    assert_same(gw.decode(data, **options), new)
    assert_same(gw.load(io.BytesIO(data), **options), new)
    assert_same(gw.salvage(data, **options).intact, new)
    gw.verify(data, **options)
    held = copied(old)
    assert gw.decode(data, base=held, out=held, follows=follows) is held
    assert_same(held, new)
    changes = {name: rest for name, *rest in gw.Patch(data, **options)}
    for name, x in new.items():
        places = np.flatnonzero(bits(x) != bits(old[name]))
        indices, values = changes.get(name, (places[:0], x.ravel()[:0]))
        assert_same([indices, values], [places, x.ravel()[places]])


@each("dtype", ALL_DTYPES)
@each("mode", MODES)
def test_any_bits_at_any_density(dtype, mode):
    old, new = {}, {}
    for n, (size, share) in enumerate(
        [(1, 1), (63, 0.3), (4097, 0.01), (9001, 0.5), (5000, 1), (70, 0)]
    ):
        old[f"t{n}"] = x = any_bits(size, dtype, n)
        chosen = np.random.default_rng(n).random(size) < share
        new[f"t{n}"] = np.where(chosen, bits(any_bits(size, dtype, n + 50)), bits(x)).view(dtype)
    data = gw.encode(new, base=old, **mode)
    read_every_way(data, old, new, mode.get("follows"))


@each("dtype", [BF16, F32, np.float16, gw.numpy_dtype("float8_e4m3fn")])
def test_the_reference_decoder_reads_a_real_step(dtype):
    old, new = model(dtype)
    data = gw.encode(new, base=old, version=2)
    found = reference.decode(data, base=reference.decode(gw.encode(old, "raw")))
    assert [one.data for one in found.tensors] == [x.tobytes() for x in new.values()]


@each("suffix", [f"index({one})" for one in INDEX_ENCODINGS] + [f"coder({one})" for one in CODERS])
@each("mode", MODES)
def test_a_named_encoding_or_coder_is_used(suffix, mode):
    old, new = model()
    data = gw.encode(new, f"lossless + {suffix}", base=old, **mode)
    read_every_way(data, old, new, mode.get("follows"))
    (layer,), named = gw.inspect(data).tensors[0].layers, suffix[6:-1]
    assert named == "auto" or (named,) in (layer.index_encodings, layer.coders)


@each("share", [0.004, 1])
def test_a_tensor_of_several_parts_and_segments(share):
    size, rng = (1 << 24) + 70_001, np.random.default_rng(0)
    old = np.resize(any_bits(100_003, "u1"), size).view(gw.numpy_dtype("float8_e4m3fn"))
    new, places = old.copy(), rng.integers(size, size=int(size * share * 0.05) + 70_000)
    new.view("u1")[places] += 1
    new.view("u1")[: int(share * 600_000)] ^= 3
    data = gw.encode({"w": new}, base={"w": old}, version=2, threads=2)
    assert data == gw.encode({"w": new}, base={"w": old}, version=2, threads=1)
    assert gw.inspect(data).tensors[0].layers[0].segments > 2
    read_every_way(data, {"w": old}, {"w": new})
    # As after a crash between the two parts.
    held = np.concatenate([new[: 1 << 24], old[1 << 24 :]])
    with pytest.raises(gw.MismatchError, match="elements from 0 on"):
        gw.Patch(data, {"w": held})
    assert_same(gw.decode(data, base={"w": held}, out={"w": held}), {"w": new})


def test_every_simd_level_gives_the_same_bytes_and_reads_them():
    pairs = [model(dtype) for dtype in (BF16, F32, np.float64, gw.numpy_dtype("float8_e5m2"))]
    before, found = gw.simd_level(), []
    try:
        for level in _kernels.LEVELS:
            _kernels.use_simd(level)
            found.append([gw.encode(new, base=old, version=2) for old, new in pairs])
            for data, (old, new) in zip(found[-1], pairs, strict=True):
                read_every_way(data, old, new)
    finally:
        _kernels.use_simd(before)
    assert all(own == found[0] for own in found)


def test_knowing_the_base_saves_a_fifth():
    old = normal((600, 1000), BF16)
    new = stepped(old, size=2e-5)
    assert len(gw.encode(new, base=old, version=2)) < 0.8 * len(gw.encode(new, base=old))


@each("dtype", [BF16, F32])
@each("share", [0.002, 0.05, 1])
def test_unrelated_values_cost_no_more_than_in_format_1(dtype, share):
    old, other = (normal(400_000, BF16, seed).astype(dtype) for seed in (0, 1))
    new = np.where(np.random.default_rng(2).random(old.size) < share, other, old)
    assert len(gw.encode(new, base=old, version=2)) <= 1.01 * len(gw.encode(new, base=old))


@each("codec", ["lossless", "topk(ratio=0.1)", "budget(bits=4)"])
@each("name", ["embedding", "bias", "scale"])
def test_one_wrong_bit_of_the_base_is_refused_even_where_nothing_changes(codec, name):
    old, new = model()
    new["bias"] = old["bias"].copy()
    data, held = gw.encode(new, codec, base=old, version=2), copied(old)
    held[name].reshape(-1).view("u2")[-1] ^= 0x8000
    before = copied(held)
    for read in (
        lambda: gw.decode(data, base=held),
        lambda: gw.decode(data, base=held, out=held),
        lambda: gw.load(io.BytesIO(data), base=held),
        lambda: gw.verify(data, base=held),
        lambda: gw.Patch(data, held),
    ):
        with pytest.raises(gw.MismatchError, match="another base") as caught:
            read()
        assert (caught.value.tensor, caught.value.refusal) == (name, "base-check")
        assert_same(held, before)
    found = gw.salvage(data, base=held)
    assert [lost.name for lost in found.lost_tensors] == [name] and len(found.intact) == 4


def test_the_check_is_the_spec_s_and_tells_order_and_signs_apart():
    assert gw.checksum(np.frombuffer(b"123456789", "u1")) == 0x31762D87
    assert gw.checksum(np.full(5000, 255, "u1")) == 0x3485134F
    x = normal(4096)
    others = [
        x,
        -x,
        x[::-1],
        np.roll(x, 1024),
        *(x * (1 - 2 * (np.arange(4096) == n)) for n in range(300)),
    ]
    assert len({gw.checksum(one.astype(F32)) for one in others}) == len(others)


def test_reading_some_names_needs_only_those_of_the_base():
    old, new = model()
    data, part = gw.encode(new, base=old, version=2), {"layer": old["layer"].copy()}
    assert_same(gw.load(io.BytesIO(data), names=["layer"], base=part), {"layer": new["layer"]})
    gw.load(io.BytesIO(data), names=["layer"], base=part, out=part)
    assert_same(part, {"layer": new["layer"]})


def test_a_writer_makes_the_same_patch_a_tensor_at_a_time():
    old, new = model()
    with gw.Writer(stream := io.BytesIO(), base=old, version=2) as writer:
        for name, x in new.items():
            writer.write(name, x)
    assert stream.getvalue() == gw.encode(new, base=old, version=2)


def test_salvage_keeps_the_rest_of_a_patch_that_lost_a_segment():
    old = normal(1_200_000, BF16)
    new = stepped(old, size=0.05)
    data = bytearray(gw.encode({"w": new}, base={"w": old}, version=2))
    data[len(data) // 2] ^= 1
    partial = gw.salvage(data, base={"w": old}).partial["w"]
    assert len(partial.ranges) == 2
    for proven in partial.ranges:
        assert_same(partial.values[proven.start : proven.stop], new[proven.start : proven.stop])


def test_changes_without_a_base_are_never_taken_for_whole_tensors():
    old, new = model()
    data = gw.encode(new, base=old, follows="step 7")
    assert gw.inspect(data).follows == "step 7"
    for options, why in (
        ({}, "follows="),
        ({"follows": "step 6", "base": old}, "'step 7', not to 'step 6'"),
        ({"follows": "step 7"}, "base="),
        ({"follows": "step 7", "dense": False}, "base="),
    ):
        for read in gw.decode, gw.verify, lambda data, **own: gw.load(io.BytesIO(data), **own):
            with pytest.raises(gw.MismatchError, match=why):
                read(data, **options)
    assert not gw.salvage(data, base=old).intact
    held = copied(old)
    for name, indices, values in gw.Patch(data, follows="step 7"):
        held[name].reshape(-1)[indices] = values
    assert_same(held, new)


def test_a_sender_may_list_the_changes_itself():
    entries = {"w": gw.Sparse([7, 2], np.array([0, 5], F32), (1 << 40,)), "whole": np.ones(2, F32)}
    data = gw.encode(entries, follows=b"\xff")
    assert gw.inspect(data).follows == b"\xff"
    found = [(name, a.tolist(), b.tolist()) for name, a, b in gw.Patch(data, follows=b"\xff")]
    assert found == [("w", [2, 7], [5, 0]), ("whole", [0, 1], [1, 1])]
    with pytest.raises(gw.LimitError):
        gw.Patch(data, follows=b"\xff", limits=gw.Limits(max_bytes=31))


def test_a_patch_against_the_base_cannot_be_read_without_it():
    old, new = model()
    with pytest.raises(gw.MismatchError, match="base="):
        gw.Patch(gw.encode(new, base=old, version=2))


@each(
    "case",
    [
        ({"follows": ""}, gw.InputError),
        ({"follows": "x" * 256}, gw.InputError),
        ({"follows": 7}, gw.InputError),
        ({"follows": "a", "version": 1}, gw.InputError),
        ({"follows": "a", "codec": "affine(bits=8)"}, gw.CodecError),
    ],
)
def test_follows_takes_a_short_name_and_an_exact_codec(case):
    with pytest.raises(case[1], match="follows"):
        gw.encode(np.ones(3), base=np.zeros(3), **case[0])


@each("name", NEW_DTYPES)
def test_a_newer_dtype_travels_exactly_and_takes_format_2_by_itself(name):
    tensors = {"plain": normal(40), "new": any_bits((7, 40), gw.numpy_dtype(name))}
    for codec in "lossless", "raw", "budget(bits=48)", "topk(k=3)":
        data = gw.encode(tensors, codec)
        assert data[4] == 2 and gw.inspect(data).tensors[1].dtype == name
        assert_same(gw.decode(data)["new"], tensors["new"])
    assert (
        gw.encode(UserDict(tensors)) == gw.encode(tensors) == gw.Encoder("lossless").encode(tensors)
    )
    assert gw.encode({"plain": normal(40)}, base=tensors)[4] == 2
    for write in (
        lambda: gw.encode(tensors, version=1),
        lambda: gw.encode({"plain": normal(40)}, base=tensors, version=1),
        lambda: gw.Writer(io.BytesIO()).write("new", tensors["new"]),
    ):
        with pytest.raises(gw.InputError, match=r"not part of format 1; pass version=2"):
            write()
