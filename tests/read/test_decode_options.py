"""Options of `encode` and `decode`: structure, like, out, dense, base, limits and metadata."""

import array
import dataclasses
import mmap
from collections import OrderedDict

import numpy as np
import pytest
from samples import (
    BF16,
    DTYPES,
    F16,
    F32,
    F64,
    LOSSY,
    METHODS,
    any_bits,
    assert_same,
    each,
    gradient,
    normal,
    relative_error,
    through,
    traced_memory,
)

import gradwire as gw

TENSORS = {"w": gradient(20, 30), "b": normal(30, BF16), "steps": np.array(7)}


def test_the_structure_comes_back():
    x = normal(3)
    for tensors in x, [], [x], [x, x], {}, {"": x, "z": x, "a": x, "権重\0": x}:
        assert_same(through(tensors, "lossless"), tensors)
    assert_same(through((x, x), "raw"), [x, x])
    assert_same(through(OrderedDict(b=x, a=x), "raw"), {"b": x, "a": x})
    assert_same(through(np.float16(2), "raw"), np.array(2, F16))


@pytest.mark.parametrize(
    "tensors",
    [
        None,
        1.5,
        [[object()]],
        {"a": {"b": print}},
        {...: normal(1)},
        {"\ud800": normal(1)},
        np.array(["a"]),
        np.array([None]),
        np.zeros(2, "M8[s]"),
        np.zeros(2, [("a", "f4")]),
        np.ma.masked_array([1.0], [True]),
    ],
)
def test_what_is_not_a_tensor_is_an_input_error(tensors):
    with pytest.raises(gw.InputError):
        gw.encode(tensors)


@each(
    "option",
    [{"version": 0}, {"version": True}, {"threads": 0}, {"seed": "1"}, {"nonfinite": "zero"}],
)
def test_bad_encode_options(option):
    with pytest.raises(gw.InputError, match=next(iter(option))):
        gw.encode(TENSORS, **option)


def test_bad_decode_options():
    data = gw.encode(TENSORS, version=1)
    for options in {"framework": "jax"}, {"limits": 5}, {"out": TENSORS, "dense": False}:
        with pytest.raises(gw.InputError):
            gw.decode(data, **options)
    with pytest.raises(gw.InputError):
        gw.decode("a path")


def test_any_buffer_is_a_message():
    data = gw.encode(TENSORS)
    with mmap.mmap(-1, len(data)) as mapped:
        mapped.write(data)
        strided = np.repeat(np.frombuffer(data, np.uint8), 2)[::2]
        for given in bytearray(data), memoryview(b"." + data)[1:], array.array("B", data), strided:
            assert_same(gw.decode(given), TENSORS)
        assert_same(gw.decode(mapped), TENSORS)


@each("codec", ["raw", "lossless", "topk(k=5) + index(int64)"])
@each("dense", [True, False])
def test_results_are_writable_and_do_not_alias_the_message(codec, dense):
    data = bytearray(gw.encode(TENSORS, codec))
    for found in gw.decode(data, dense=dense).values():
        for x in (found.indices, found.values) if isinstance(found, gw.Sparse) else (found,):
            assert x.flags.writeable and x.flags.aligned
            assert not np.shares_memory(x, np.frombuffer(data, np.uint8))


def test_like_checks_structure_names_shapes_and_dtypes_but_not_order():
    data = gw.encode(TENSORS)
    assert_same(gw.decode(data, like=dict(reversed(TENSORS.items()))), TENSORS)
    for like, name in (
        (TENSORS | {"w": TENSORS["w"].T}, "w"),
        (TENSORS | {"b": normal(30, F16)}, "b"),
        (TENSORS | {"more": normal(1)}, "more"),
        ({"w": TENSORS["w"], "b": TENSORS["b"]}, "steps"),
        (list(TENSORS.values()), None),
    ):
        for read in gw.decode, gw.verify:
            with pytest.raises(gw.MismatchError) as caught:
                read(data, like=like)
            assert caught.value.tensor == name


def test_a_sparse_tensor_refuses_ragged_lists_and_impossible_shapes():
    for indices, shape in ([[0], [1, 2]], (3,)), ([0, 1], (-1,)), ([0, 1], 2.5), ([0, 1], 2**63):
        with pytest.raises(gw.InputError):
            gw.Sparse(indices, [1.0, 2.0], shape)


def test_a_sparse_tensor_serves_as_like():
    for x in gw.Sparse(np.array([1]), np.array([2.0]), (3,)), gw.Sparse([1], [2.0], 3):
        assert gw.decode(gw.encode(x), like=x).tolist() == x.to_dense().tolist() == [0, 2, 0]


@each("codec", METHODS)
def test_out_is_overwritten_whole_whatever_its_layout(codec):
    tensors = {dtype.name: gradient(20, 30, dtype) for dtype in (F64, F32, BF16)}
    tensors |= {"zeros": np.zeros((2, 2), F32), "scalar": normal(()), "empty": normal((0, 2))}
    data = gw.encode(tensors, codec, seed=0)
    for order in "CF":
        out = {name: np.full(x.shape, np.nan, x.dtype, order) for name, x in tensors.items()}
        assert gw.decode(data, out=out) is out
        assert_same(out, gw.decode(data))


def test_out_may_be_strided_or_big_endian_but_must_be_writable():
    x, whole, swapped = normal(5), np.zeros(10, F32), np.zeros(5, ">f4")
    gw.decode(gw.encode([x, x]), out=[whole[::2], swapped])
    assert (whole[::2] == x).all() and not whole[1::2].any() and (swapped == x).all()
    with pytest.raises(gw.InputError, match="writable"):
        gw.decode(gw.encode(x), out=np.frombuffer(bytes(20), F32))


def test_dense_false_gives_sparse_only_for_what_is_stored_sparse():
    data = gw.encode(TENSORS, {"w": "topk(k=9)", "*": "affine(bits=8)"})
    found, dense = gw.decode(data, dense=False), gw.decode(data)
    assert [isinstance(x, gw.Sparse) for x in found.values()] == [True, False, False]
    assert_same(found["w"].indices, np.flatnonzero(dense["w"]))
    assert_same(found["w"].to_dense(), dense["w"])


@each("kind", [np.int32, np.uint32, np.int64, np.uint64, ">i8"])
def test_sparse_indices_come_in_any_order_and_integer_type(kind):
    indices, values = np.array([7, 0, 3], kind), np.array([1, 2, 3], F32)
    back = through(gw.Sparse(indices, values, (2, 4)), "raw")
    assert back.tolist() == [[2, 0, 0, 3], [0, 0, 0, 1]]
    assert (indices.tolist(), values.tolist()) == ([7, 0, 3], [1, 2, 3])


@each("dtype", DTYPES)
def test_a_lossless_difference_keeps_every_bit(dtype):
    base, x = any_bits(500, dtype, 1), any_bits(500, dtype, 2)
    x[::3] = base[::3]
    for given in x, gw.Sparse(np.arange(0, 500, 2), x[::2], (500,)):
        expected = given.to_dense() if isinstance(given, gw.Sparse) else x
        assert_same(gw.decode(gw.encode(given, base=base), base=base), expected)


@each("codec", LOSSY)
def test_a_lossy_difference_is_the_codec_applied_to_the_change(codec):
    base = {"w": np.round(gradient(30, 30, F64, 1) * 64), "n": np.array(5)}
    change = np.round(gradient(30, 30, F64) * 1024) / 1024
    x = {"w": base["w"] + change, "n": np.array(6)}
    back = gw.decode(gw.encode(x, codec, base=base, seed=0), base=base)
    alone = through({"w": change}, codec)["w"]
    assert back["n"] == 6
    if codec.startswith("budget"):
        # The base's digest takes some of the size.
        assert relative_error(back["w"] - base["w"], change) < 4 * relative_error(alone, change)
    else:
        np.testing.assert_allclose(back["w"] - base["w"], alone, atol=1e-12)


@each("codec", ["affine(bits=8)", "topk(k=1)", "demo"])
def test_differences_that_arithmetic_cannot_carry_travel_exactly(codec):
    top = np.finfo(F32).max
    base, x = np.array([np.nan, np.inf, -top, 1], F32), np.array([1, 2, top, 1], F32)
    assert_same(gw.decode(gw.encode(x, codec, base=base), base=base), x)
    with pytest.raises(gw.NonFiniteError):
        gw.encode(base, codec, base=x)
    assert_same(gw.decode(gw.encode(base, codec, base=x, nonfinite="keep"), base=x), base)


def test_a_difference_is_never_taken_for_whole_tensors_or_added_to_others():
    data = gw.encode(TENSORS, base=TENSORS)
    assert_same(gw.decode(data, base=dict(reversed(TENSORS.items()))), TENSORS)
    for base in None, TENSORS | {"steps": np.array(8)}, TENSORS | {"more": normal(1)}:
        for read in gw.decode, gw.verify:
            with pytest.raises(gw.MismatchError, match="base"):
                read(data, base=base)
    with pytest.raises(gw.InputError, match="'w'"):
        gw.encode(TENSORS, base=TENSORS | {"w": normal(600)})


@each("codec", ["lossless", "topk(k=20)"])
def test_a_base_is_updated_in_place_tied_weights_included(codec):
    old, new = normal(50), normal(50, seed=1)
    held = {"in": old, "out": old}
    data = gw.encode({"in": new, "out": new}, codec, base=held)
    expected = gw.decode(data, base=held)
    assert_same(gw.decode(data, base=held, out=held), expected)


@pytest.mark.parametrize(
    ("limit", "needed"),
    [
        ("max_bytes", 4 * 64 + 8),
        ("max_tensors", 2),
        ("max_rank", 3),
        ("max_layers", 2),
        ("max_name_bytes", 5),
        ("max_metadata_bytes", 4),
    ],
)
def test_each_limit_admits_exactly_its_value_and_names_itself(limit, needed):
    tensors = {"first": normal((4, 4, 4)), "nan": np.array([np.nan])}
    tensors["first"][0, 0, 0] = np.inf
    data = gw.encode(tensors, "sign", nonfinite="keep", metadata={"a": 1})
    for read in gw.decode, gw.verify, lambda data, limits: gw.Decoder(limits=limits).feed(data):
        read(data, limits=gw.Limits(**{limit: needed}))
        with pytest.raises(gw.LimitError, match=limit):
            read(data, limits=gw.Limits(**{limit: needed - 1}))


def test_limits_are_checked_when_they_are_made():
    for field in dataclasses.fields(gw.Limits):
        with pytest.raises(gw.InputError, match=field.name):
            gw.Limits(**{field.name: -1})
    with pytest.raises(gw.LimitError, match="max_record_bytes"):
        gw.decode(gw.encode(TENSORS), limits=gw.Limits(max_record_bytes=1000))


def test_default_limits_admit_2_gib_and_refuse_terabytes_before_allocating():
    def nearly_empty(size):
        return gw.Sparse([0], np.ones(1, F32), (size,))

    gw.verify(gw.encode(nearly_empty(1 << 29)))
    data = gw.encode(nearly_empty(1 << 40))
    with traced_memory() as memory:
        with pytest.raises(gw.LimitError, match="max_bytes"):
            gw.decode(data)
        assert gw.inspect(data).tensors[0].shape == gw.decode(data, dense=False).shape
        gw.verify(data, like=nearly_empty(1 << 40))
    assert memory.peak < 1 << 20


def test_a_failed_allocation_is_a_limit_error():
    data = gw.encode(gw.Sparse([0], np.ones(1, F32), (1 << 60,)))
    with pytest.raises(gw.LimitError, match="memory") as caught:
        gw.decode(data, limits=gw.Limits(max_bytes=1 << 63))
    assert caught.value.refusal == "limit-memory"


def test_metadata_comes_back():
    metadata = {"step": np.int64(3), "who": "é", "raw": b"\0", "nested": {"loss": [0.5, None]}}
    assert gw.inspect(gw.encode(TENSORS, metadata=metadata)).metadata == metadata
    assert gw.inspect(gw.encode(TENSORS)).metadata == {}


@pytest.mark.parametrize(
    "metadata", [[1], {1: 2}, {"a": normal(2)}, {"a": 2**64}, {"a": "x" * 2**16}]
)
def test_metadata_that_a_reader_would_refuse_is_not_sent(metadata):
    with pytest.raises(gw.InputError, match="metadata"):
        gw.encode(TENSORS, metadata=metadata)


@each("codec", METHODS)
def test_inspect_and_annotate_account_for_every_byte(codec):
    data = gw.encode(TENSORS, codec, seed=0)
    info = gw.inspect(data)
    assert (info.version, info.structure, info.size) == (1, "mapping", len(data))
    forms = [(name, x.shape, x.dtype.name) for name, x in TENSORS.items()]
    assert [(t.name, t.shape, t.dtype) for t in info.tensors] == forms
    fields = gw.annotate(data)
    assert b"".join(data[f.offset : f.offset + f.size] for f in fields) == data
    records = [f.offset for f in fields if f.name == "record link"]
    assert sum(t.size for t in info.tensors) == records[-1] - records[0]
    assert all(12 < t.header_bytes < 80 for t in info.tensors)


def test_a_newer_receiver_gets_the_newest_version_known():
    assert gw.inspect(gw.encode(TENSORS, version=7)).version == 2


def test_codec_for_follows_the_rules():
    rules = {"*.bias": "raw", "a*": "sign"}
    assert gw.codec_for(rules, "a.bias", (3,), F32) == gw.Codec.parse("raw")
    assert (
        gw.codec_for(lambda name, shape, dtype: f"topk(k={shape[0]})", "", (3,), F32).selector.k
        == 3
    )
    with pytest.raises(gw.CodecError, match="no rule"):
        gw.codec_for(rules, "b", (3,), F32)


def test_a_sparse_that_no_message_could_hold():
    with pytest.raises(gw.InputError, match="dimensions"):
        gw.Sparse([0], [1.0], (1,) * 300)
    with pytest.raises(gw.InputError, match="one value for each"):
        gw.encode(gw.Sparse(0, 1.0, (3,)))
