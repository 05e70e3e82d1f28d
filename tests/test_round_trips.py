"""Generated round trips over dtype, shape, codec, index encoding and coder."""

import math

import ml_dtypes
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from samples import (
    CODERS,
    DTYPES,
    EXACT,
    F32,
    F64,
    FLOATS,
    INDEX_ENCODINGS,
    METHODS,
    any_bits,
    assert_same,
    each,
    normal,
)

import gradwire as gw

seeds = st.integers(0, 2**32)
shapes = st.one_of(
    st.lists(st.integers(0, 7), max_size=4).map(tuple),
    st.tuples(st.integers(1, 3000)),
    st.tuples(st.integers(1, 70), st.integers(1, 70)),
)
storage = st.builds(
    " + index({}) + coder({})".format, st.sampled_from(INDEX_ENCODINGS), st.sampled_from(CODERS)
)


@st.composite
def floats(draw):
    """Finite tensors, from subnormal to half the dtype's largest value."""
    dtype, shape = draw(st.sampled_from([F32, *FLOATS])), draw(shapes)
    rng = np.random.default_rng(draw(seeds))
    x = rng.standard_normal(shape)
    kinds = x, x**5, np.round(x), x * (x > 1), x / 1000 + 1, -np.abs(x), np.ones(shape)
    x, limits = draw(st.sampled_from(kinds)), ml_dtypes.finfo(dtype)
    exponents = st.integers(limits.minexp - limits.nmant, limits.maxexp - 2)
    exponent = draw(st.one_of(st.just(0), exponents))
    return np.asarray(np.ldexp(x / (np.abs(x).max(initial=0) or 1), exponent)).astype(dtype)


def round_trip(x, codec, storage, seed):
    """How positions and codes are stored must change no value. Gives both sides flat, in a unit
    near their largest, and the slack that rounding to the dtype needs in that unit."""
    data = gw.encode(x, codec + storage, seed=seed)
    back = gw.decode(data)
    assert (back.dtype, back.shape) == (x.dtype, x.shape)
    assert_same(back, gw.decode(gw.encode(x, codec, seed=seed)))
    x, back, limits = x.astype(F64).ravel(), back.astype(F64).ravel(), ml_dtypes.finfo(x.dtype)
    shift = -math.frexp(np.abs(x).max(initial=0))[1]
    x, back = np.ldexp(x, shift), np.ldexp(back, shift)
    least = math.ldexp(float(limits.smallest_subnormal), shift)
    rounding = float(limits.eps) * (0.51 if limits.bits < 32 else 4)
    return x, back, rounding * np.maximum(np.abs(x), np.abs(back)) + least


def by_block(function, x, block):
    starts = np.arange(0, x.size, block)
    return np.repeat(function.reduceat(x, starts), block)[: x.size] if x.size else x


@each("codec", EXACT)
@given(st.sampled_from(DTYPES), shapes, storage, seeds, st.sampled_from([0, 0.5, 0.99]))
def test_exact_codecs_keep_every_bit(codec, dtype, shape, storage, seed, zeros):
    x = any_bits(shape, dtype, seed)
    x[np.random.default_rng(seed).random(shape) < zeros] = 0
    assert_same(gw.decode(gw.encode(x, codec + storage)), x)
    base = any_bits(shape, dtype, seed)
    assert_same(gw.decode(gw.encode(x, codec + storage, base=base), base=base), x)


@given(st.sampled_from(DTYPES), st.integers(1, 2**58), st.integers(0, 200), storage, seeds)
def test_sparse_tensors_keep_every_entry(dtype, size, count, storage, seed):
    size = min(size, 2**26) if "bitmap" in storage else size
    indices = np.unique(np.random.default_rng(seed).integers(0, size, count))
    values = any_bits(indices.shape, dtype, seed)
    data = gw.encode(gw.Sparse(indices[::-1], values[::-1], (size,)), "lossless" + storage)
    back = gw.decode(data, dense=False)
    assert_same([back.indices, back.values], [indices, values])


@given(st.sampled_from(METHODS), st.lists(floats(), max_size=3), storage, seeds, st.booleans())
def test_every_reader_agrees_on_every_method(codec, tensors, storage, seed, named):
    tensors = {f"t{n}": x for n, x in enumerate(tensors)} if named else tensors
    data = gw.encode(tensors, codec + storage, seed=seed)
    back = gw.decode(data)
    gw.verify(data)
    assert_same(gw.decode(data, like=tensors), back)
    assert_same(gw.decode(data, out=gw.decode(gw.encode(tensors))), back)
    back = back if named else dict(enumerate(back))
    assert_same(gw.Decoder().feed(data), back)
    entries = gw.decode(data, dense=False)
    for key, x in back.items():
        found = entries[key]
        assert_same(found.to_dense() if isinstance(found, gw.Sparse) else found, x)


@given(floats(), st.floats(0.001, 1), st.sampled_from(["", ", chunk=7", ", tile=5"]), storage)
def test_topk_loses_at_most_the_share_that_it_drops(x, ratio, tiling, storage):
    area = {"": x.size, ", chunk=7": 7, ", tile=5": 25}[tiling]
    share = max(1, math.floor(ratio * area)) / max(area, 1)
    x, back, _ = round_trip(x, f"topk(ratio={ratio}{tiling})", storage, 0)
    assert ((back == x) | (back == 0)).all()
    assert np.sum((back - x) ** 2) <= (1 - share + 1e-9) * np.sum(x**2)


@given(floats(), st.sampled_from([2.0**-20, 0.25, 1]), storage)
def test_threshold_loses_only_what_is_below_it(x, value, storage):
    back = gw.decode(gw.encode(x, f"threshold(value={value}){storage}"))
    assert_same(back, np.where(np.abs(x.astype(F64)) >= value, x, np.zeros_like(x)))


@given(floats(), st.sampled_from(["randk(ratio=0.7)", "bernoulli(p=0.7)"]), storage, seeds)
def test_random_selectors_scale_what_they_keep(x, codec, storage, seed):
    gain = x.size / max(1, math.floor(0.7 * x.size)) if "randk" in codec else 1 / 0.7
    x, back, slack = round_trip(x, codec, storage, seed)
    assert ((back == 0) | (np.abs(back - gain * x) <= slack)).all()


@given(floats(), st.sampled_from(FLOATS[1:]), storage)
def test_cast_is_within_half_a_place(x, stored, storage):
    limits, wide = ml_dtypes.finfo(stored), x.astype(F64).clip(-1e300, 1e300)
    back = gw.decode(gw.encode(x, f"cast(dtype={stored}){storage}")).astype(F64)
    wide = wide.clip(-float(limits.max), float(limits.max))
    half = np.maximum(np.abs(wide) * float(limits.eps), float(limits.smallest_subnormal)) / 2
    # Only saturation gives a value that the tensor's own dtype may have to round again.
    again = (np.abs(wide) == float(limits.max)) * np.abs(wide) * float(ml_dtypes.finfo(x.dtype).eps)
    assert (np.abs(back - wide) <= half + again).all()


@each("rounding", ["nearest", "stochastic"])
@each("symmetric", [False, True])
@given(
    floats(),
    st.one_of(st.integers(2, 20), st.sampled_from([255, 256, 257, 4096, 65536])),
    st.sampled_from([1, 3, 256, "tensor"]),
    storage,
    seeds,
)
def test_affine_is_within_its_step(rounding, symmetric, x, bins, block, storage, seed):
    bins = max(bins, 3) if symmetric else bins
    codec = f"affine(bins={bins}, block={block}, symmetric={symmetric}, rounding={rounding})"
    x, back, slack = round_trip(x, codec, storage, seed)
    block = max(x.size, 1) if block == "tensor" else block
    low, high = by_block(np.minimum, x, block), by_block(np.maximum, x, block)
    step = np.maximum(-low, high) / ((bins - 1) // 2) if symmetric else (high - low)
    step = step if symmetric else step / max(bins - 2, 1)
    allowed = step * (0.51 if rounding == "nearest" else 1.01) + 2 * slack
    assert (np.abs(back - x) <= allowed).all()


@given(floats(), st.sampled_from([1, 5, 200, 32767]), st.sampled_from([1, 2, 3, np.inf]), storage)
def test_dither_is_within_one_level(x, levels, p, storage):
    x, back, slack = round_trip(x, f"dither(levels={levels}, norm={p})", storage, 0)
    step = np.linalg.norm(x, p) / levels if x.size else 0
    assert (np.abs(back - x) <= 1.01 * step + 2 * slack).all()
    assert (back * x >= 0).all()


@given(floats(), storage, seeds)
def test_natural_is_within_a_factor_of_two(x, storage, seed):
    normal_from = np.finfo(F64 if x.dtype == F64 else F32).smallest_normal
    is_normal = np.abs(x.astype(F64).ravel()) >= normal_from
    x, back, _ = round_trip(x, "natural", storage, seed)
    assert ((back / np.where(x, x, 1) > 0.5) & (np.abs(back) < 2 * np.abs(x)))[is_normal].all()


@given(floats(), st.sampled_from([1, 3, 30, 127]), st.sampled_from([2, np.inf]), storage, seeds)
def test_natural_dither_is_within_a_factor_of_two_or_its_least_level(x, levels, p, storage, seed):
    x, back, slack = round_trip(x, f"natural_dither(levels={levels}, norm={p})", storage, seed)
    least = np.linalg.norm(x, p) * 2.0 ** (1 - levels) if x.size else 0
    assert (np.abs(back - x) <= np.maximum(np.abs(x), least) + 2 * slack).all()
    assert (back * x >= 0).all()


@each("codec", ["codebook(bits=1)", "codebook(bits=9)", "codebook(bins=5, sigmas=4)"])
@given(floats(), storage)
def test_a_codebook_does_better_than_the_mean_alone(codec, x, storage):
    x, back, slack = round_trip(x, codec, storage, 0)
    mean = x.mean() if x.size else 0
    assert np.linalg.norm(back - x) <= np.linalg.norm(x - mean) + np.linalg.norm(slack) + 1e-11


@given(floats(), st.sampled_from([1, 2]), storage)
def test_sign_has_the_error_of_its_formula(x, p, storage):
    x, back, slack = round_trip(x, f"sign(norm={p})", storage, 0)
    magnitude = np.mean(np.abs(x) ** p) ** (1 / p) if x.size else 0
    assert (np.abs(back - np.sign(x) * magnitude) <= slack + 1e-12).all()


@given(floats(), st.floats(0.01, 0.5), storage, seeds)
def test_jointsq_drops_only_the_smallest_and_dithers_the_rest(x, ratio, storage, seed):
    x, back, slack = round_trip(x, f"jointsq(ratio={ratio})", storage, seed)
    largest = np.abs(x).max(initial=0)
    assert (np.abs(back - x) <= np.maximum(np.abs(x), largest / 2) + 2 * slack).all()
    if ratio >= 0.25:
        assert (np.abs(back - x) <= largest / 128 + 2 * slack).all()


@each("transform", ["dct(tile=1)", "dct(tile=13)", "dct", "rotate", "rotate(block=4)"])
@given(floats(), storage, seeds)
def test_a_transform_alone_loses_only_rounding(transform, x, storage, seed):
    x, back, slack = round_trip(x, transform, storage, seed)
    assert np.linalg.norm(back - x) <= 8 * np.linalg.norm(slack)


@each("coder", CODERS)
@each("index", INDEX_ENCODINGS)
def test_the_named_encoding_and_coder_are_the_ones_used(index, coder):
    data = gw.encode(normal(5000), f"topk_int8 + index({index}) + coder({coder})")
    (layer,) = gw.inspect(data).tensors[0].layers
    assert layer.index_encodings == ("delta" if index == "auto" else index,)
    assert set(layer.coders) <= ({"none", "rice", "rans"} if coder == "auto" else {coder})
