"""Each deterministic method against a few lines of NumPy written from its definition."""

import math

import ml_dtypes
import numpy as np
import pytest
from samples import BF16, F16, F32, F64, FLOAT8, assert_same, each, gradient, normal, through

import gradwire as gw

WIDE_AND_NARROW = [F64, F32, F16, BF16]


def keep_largest(x, k):
    flat = x.ravel()
    places = np.argsort(-np.abs(flat.astype(F64)), kind="stable")[:k]
    out = np.zeros_like(flat)
    out[places] = flat[places]
    # Zeros are not sent, so a chosen -0 comes back as +0.
    out[out == 0] = 0
    return out.reshape(x.shape)


def tiles_of(matrix, height, width):
    for top in range(0, matrix.shape[0], height):
        for left in range(0, matrix.shape[1], width):
            yield matrix[top : top + height, left : left + width]


def keep_largest_of_tiles(matrix, k, height, width):
    out = matrix.copy()
    for tile in tiles_of(out, height, width):
        tile[:] = keep_largest(tile, math.ceil(k * tile.size / (height * width)))
    return out


def as_sparse(x):
    places = np.flatnonzero(x)[::-1]
    return gw.Sparse(places, x.ravel()[places], x.shape)


def hard_to_rank(size, dtype):
    """Plain noise, then inputs that mislead a sample or are full of ties."""
    x = normal(size)
    strided = np.where(np.arange(size) % 7 == 3, 100 + x, x / 1000)
    hidden = np.where(np.arange(size) % 61 == 30, 0, x)
    kinds = x, np.round(x), np.sort(np.abs(x)), np.ones(size), strided, hidden, x * (x > 2.5)
    return [kind.astype(dtype) for kind in kinds]


@each("dtype", WIDE_AND_NARROW)
@each("size", [1, 100, 5000, 40_000])
def test_topk(dtype, size):
    for x in hard_to_rank(size, dtype):
        for ratio in (0.001, 0.2, 1):
            expected = keep_largest(x, max(1, math.floor(ratio * size)))
            assert_same(through(x, f"topk(ratio={ratio})"), expected)
            assert_same(through(as_sparse(x), f"topk(ratio={ratio})"), expected)
        assert_same(through(x, "topk(k=7)"), keep_largest(x, 7))


@each("threads", [1, 3])
def test_topk_of_a_tensor_too_long_for_one_pass(threads):
    size = (1 << 20) + 77
    x = normal(size)
    for values in (x, np.round(x), np.ones(size, F32), np.arange(size, dtype=F32)):
        assert_same(through(values, "topk(k=3000)", threads=threads), keep_largest(values, 3000))


@each("dtype", WIDE_AND_NARROW)
def test_topk_of_chunks(dtype):
    for x in hard_to_rank(1003, dtype):
        for k, chunk in (3, 10), (1, 1), (64, 256), (100, 4096):
            expected = keep_largest_of_tiles(x.reshape(1, -1), k, 1, chunk).reshape(17, 59)
            for given in (x.reshape(17, 59), as_sparse(x.reshape(17, 59))):
                assert_same(through(given, f"topk(k={k}, chunk={chunk})"), expected)


@each("shape", [(16, 24), (19, 3, 7), (1, 100), (100, 1), (3, 3), (200,), (700, 401)])
def test_topk_of_tiles(shape):
    small = math.prod(shape) < 1000
    k, tile = (5, 8) if small else (64, 64)
    for x in hard_to_rank(math.prod(shape), F32)[: None if small else 2]:
        matrix, form = (x.reshape(shape[0], -1), (tile, tile)) if shape[1:] else (x[None], (1, 64))
        expected = keep_largest_of_tiles(matrix, k, *form).reshape(shape)
        for given in (x.reshape(shape), as_sparse(x.reshape(shape))):
            assert_same(through(given, f"topk(k={k}, tile={tile})"), expected)


@each("dtype", [F64, F32, BF16])
def test_topk_of_tiles_whose_largest_values_cluster(dtype):
    x = normal((130, 200))
    by_row, by_column = np.exp(3 * normal((130, 1), seed=1)), np.exp(3 * normal(200, seed=2))
    for matrix in (x * by_row, x * by_column, x * (x > 2.5), np.round(x), np.ones_like(x)):
        given = matrix.astype(dtype)
        for k in (1, 64, 300, 4096):
            expected = keep_largest_of_tiles(given, k, 64, 64)
            assert_same(through(given, f"topk(k={k}, tile=64)"), expected)


@each("threads", [1, 3])
def test_topk_of_tiles_over_several_bands(threads):
    x = normal((2100, 520))
    expected = keep_largest_of_tiles(x, 9, 100, 100)
    assert_same(through(x, "topk(k=9, tile=100)", threads=threads), expected)


def test_a_threshold_that_most_of_a_long_tensor_passes():
    x = normal(1_400_000)
    assert_same(through(x, "threshold(value=0.1)"), np.where(np.abs(x) >= 0.1, x, 0))


@each("period", [1, 2, 3])
def test_dense_positions_take_about_the_smaller_encoding(period):
    chosen = np.cumsum(np.random.default_rng(0).integers(period, period + 2, 100_000))
    x = gw.Sparse(chosen, np.ones(chosen.size, np.uint8), (int(chosen[-1]) + 1,))
    auto, *named = (len(gw.encode(x, f"index({name})")) for name in ("auto", "delta", "bitmap"))
    assert auto <= 1.03 * min(named)


@each("dtype", WIDE_AND_NARROW)
def test_threshold(dtype):
    x = (np.round(normal(400_000) * 8) / 8).astype(dtype)
    for value in (0.01, 0.5, 3):
        expected = np.where(np.abs(x) >= value, x, np.zeros_like(x))
        assert_same(through(x, f"threshold(value={value})"), expected)


def nearest_in(x, dtype):
    """By searching every finite value of a narrow dtype, so that nothing is rounded twice."""
    patterns = np.arange(1 << 8 * dtype.itemsize - 1, dtype=f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        levels = patterns[np.isfinite(patterns)].astype(F64)
    middles, magnitudes = (levels[1:] + levels[:-1]) / 2, np.abs(x.astype(F64))
    below, above = (np.searchsorted(middles, magnitudes, side) for side in ("left", "right"))
    return np.copysign(levels[np.where(below % 2, above, below)], x) + 0, middles


@each("stored", [F16, BF16, *FLOAT8])
@each("dtype", [F64, F32])
def test_cast_rounds_once_to_nearest_even_and_saturates(stored, dtype):
    ties = nearest_in(np.zeros(1), stored)[1].astype(dtype)
    ends = np.array([np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal, 0], dtype)
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), ends])
    x = np.concatenate([x, -x])
    assert_same(through(x, f"cast(dtype={stored})"), nearest_in(x, stored)[0].astype(dtype))


def test_a_cast_to_a_wider_range_stays_finite_in_the_narrower_tensor():
    assert through(np.array([65504], F16), "cast(dtype=bfloat16)")[0] == 65504


@each("dtype", [F64, F32])
@each("bits", [2, 4, 8, 12])
def test_symmetric_affine(dtype, bits):
    x = normal((10, 64), dtype)
    for block, axis in (64, 1), ("tensor", None):
        largest = np.abs(x).max(axis, keepdims=True).astype(F64)
        scale = (largest / (2 ** (bits - 1) - 1)).astype(dtype)
        back = through(x, f"affine(bits={bits}, symmetric=true, block={block})")
        assert_same(back, np.round(x / scale) * scale + 0)


@each("bins", [3, 4, 10, 256])
@each("centre", [0, 2, -2, 30, -30])
def test_affine_takes_the_finest_grid_with_an_integer_zero_point(bins, centre):
    x = normal((8, 50), F64) + centre
    back = through(x, f"affine(bins={bins}, block=50)")
    zeros = np.arange(-40 * bins, 40 * bins)
    for row, found in zip(x, back, strict=True):
        # The grid runs from -zero to bins - 1 - zero steps, and its least scale is set by one end.
        with np.errstate(divide="ignore"):
            scales = np.concatenate([row.min() / -zeros, row.max() / (bins - 1 - zeros)])
        both = np.tile(zeros, 2)[(scales > 0) & np.isfinite(scales)]
        scales = scales[(scales > 0) & np.isfinite(scales)]
        low, high = -both * scales, (bins - 1 - both) * scales
        scale = scales[(low <= row.min() + 1e-12) & (high >= row.max() - 1e-12)].min()
        np.testing.assert_allclose(found, np.round(row / scale) * scale, rtol=1e-12)


def test_affine_with_two_levels_takes_the_nearer_end():
    x = normal((8, 50))
    low, high = x.min(1, keepdims=True), x.max(1, keepdims=True)
    assert_same(through(x, "affine(bits=1, block=50)"), np.where(x - low > high - x, high, low))


def test_affine_keeps_its_precision_far_from_zero():
    x = np.linspace(1000, 1001, 256, dtype=F32)
    assert np.abs(through(x, "affine(bits=8)") - x).max() <= 0.5 / 254 + np.spacing(x[0])


def test_a_subnormal_scale_still_covers_a_symmetric_constant():
    x = np.array([2.0**-121], F32)
    error = abs(float(through(x, "affine(bits=16, symmetric=true)")[0]) - 2.0**-121)
    assert error <= 0.51 * 2.0**-121 / 32767


def bin_means(v, bins, sigmas):
    v = v.astype(F64)
    codes = np.round((v - v.mean()) / (sigmas * v.std() / bins) + bins // 2).clip(0, bins - 1)
    means = {code: v[codes == code].mean() for code in np.unique(codes)}
    return np.array([means[code] for code in codes])


@each("dtype", [F64, F32])
@each("bins", [2, 4, 5, 64])
def test_codebook_of_even_bins(dtype, bins):
    x = normal(3000, dtype) + 3
    back = through(x, f"codebook(bins={bins}, sigmas=6)")
    np.testing.assert_allclose(back, bin_means(x, bins, 6), rtol=1e-6)


@pytest.mark.parametrize(("bits", "optimum"), [(1, 0.3634), (2, 0.1175), (3, 0.03455), (4, 0.0095)])
def test_a_fitted_codebook_is_a_lloyd_max_quantizer(bits, optimum):
    """The optima are the least mean squared errors of such quantizers on a unit Gaussian."""
    x = normal(30_000, F64)
    back = through(x, f"codebook(bits={bits})")
    levels = np.unique(back)
    assert levels.size == 2**bits
    np.testing.assert_allclose(levels, [x[back == level].mean() for level in levels], atol=1e-12)
    assert np.mean(levels[np.abs(x[:, None] - levels).argmin(1)] == back) > 0.99
    assert np.mean((back - x) ** 2) < 1.03 * optimum


def test_a_fitted_codebook_is_exact_on_few_distinct_values():
    x = np.random.default_rng(0).choice(np.array([-3, 0.25, 1, 1 + 2**-23], F32), 1000)
    assert_same(through(x, "codebook(bits=2)"), x)


@each("bits", [1, 8])
def test_a_fitted_codebook_spends_no_level_on_zeros(bits):
    x, places = np.zeros(300_000, F32), np.arange(0, 300_000, 100)
    x[places] = normal(3000)
    expected = np.zeros_like(x)
    expected[places] = through(x[places], f"codebook(bits={bits})")
    assert_same(through(x, f"codebook(bits={bits})"), expected)


@each("dtype", [F64, F32])
def test_sign(dtype):
    x = normal(3000, dtype)
    for zeros in (0, 500):
        x[:zeros] = 0
        wide = x.astype(F64)
        for norm, magnitude in (1, np.abs(wide).mean()), (2, np.linalg.norm(wide) / x.size**0.5):
            back = through(x, f"sign(norm={norm})")
            np.testing.assert_allclose(back, np.sign(x) * magnitude, rtol=8 * np.finfo(dtype).eps)


def greedy_widths(x, budget):
    upgrades = sorted(
        (-(value**2) * (4.0**-old - 4.0**-new) / (new - old), new, place, new - old)
        for place, value in enumerate(x.astype(F64))
        for old, new in ((0, 2), (2, 4), (4, 8))
    )
    widths = np.zeros(x.size, int)
    for _, new, place, cost in upgrades:
        budget -= cost
        if budget < 0:
            break
        widths[place] = new
    return widths


@each("ratio", [0.005, 0.03, 0.1, 0.2, 0.25])
def test_jointsq_shares_its_bits_greedily(ratio):
    x = (normal(600) * np.exp(normal(600, seed=1))).astype(F32)
    widths = greedy_widths(x, int(32 * ratio * x.size))
    data = gw.encode(x, f"jointsq(ratio={ratio})", seed=0)
    assert gw.decode(data, dense=False).indices.tolist() == np.flatnonzero(widths).tolist()
    back = gw.decode(data)
    for width, levels in (2, 2), (4, 8), (8, 128):
        own = widths == width
        step = np.abs(x[own]).max(initial=1e-30) / levels
        np.testing.assert_allclose(back[own] / step, np.round(back[own] / step), atol=1e-4)
        assert (np.abs(back - x)[own] <= step).all()


def dct_of_tiles(matrix, tile, inverse=False):
    def basis(n):
        rows = np.cos(np.pi * np.outer(np.arange(n), np.arange(n) + 0.5) / n)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        return rows.T if inverse else rows

    out = matrix.astype(F64)
    for part in tiles_of(out, tile, tile):
        part[:] = basis(part.shape[0]) @ part @ basis(part.shape[1]).T
    return out


@each("dtype", [F64, F32])
@each("shape", [(128, 64), (70, 3, 30), (5, 5)])
def test_demo_keeps_the_largest_dct_coefficients_of_each_tile(dtype, shape):
    x = normal(shape, dtype)
    kept = keep_largest_of_tiles(dct_of_tiles(x.reshape(shape[0], -1), 64), 32, 64, 64)
    expected = dct_of_tiles(kept, 64, inverse=True).reshape(shape)
    np.testing.assert_allclose(through(x, "demo"), expected, atol=100 * np.finfo(dtype).eps)


@each("dtype", [F64, F32])
@each("tile", [8, 16, 32, 64])
@each("shape", [(128, 192), (150, 70), (64, 5), (3, 130)])
def test_the_dct_is_exact_to_rounding(dtype, tile, shape):
    x = normal(shape, dtype)
    error = through(x, f"dct(tile={tile})") - x
    assert np.sqrt(np.mean(error**2)) < 8 * np.finfo(dtype).eps


@each("place", [(0, 0), (70, 127), (5, 129), (129, 3)])
def test_the_dct_checks_the_range_of_whole_and_ragged_tiles(place):
    x = normal((130, 131))
    x[place] = 1e38
    assert_same(through(x, "dct"), x)
    x[place] = np.nan
    with pytest.raises(gw.NonFiniteError):
        gw.encode(x, "demo")


def test_rotate_is_random_signs_and_a_hadamard_transform():
    """A spike spreads evenly over its block, and so does the one coefficient that is kept."""
    for size, place in (256, 77), (64 + 32 + 4, 70):
        x = np.zeros(size, F32)
        x[place] = 8
        kept = through(x, "rotate + topk(k=1)")
        block = slice(0, 256) if size == 256 else slice(64, 96)
        np.testing.assert_allclose(np.abs(kept[block]), 8 / kept[block].size, rtol=1e-6)
        assert np.count_nonzero(kept) == kept[block].size


def test_rotate_turns_skewed_values_gaussian():
    for x in (np.ones(4096), np.abs(gradient(64, 64, F64))):
        error = np.sum((through(x, "rotate + sign") - x) ** 2) / np.sum(x**2)
        assert error == pytest.approx(1 - 2 / np.pi, abs=0.04)


def test_topk_int8():
    x = gradient(40, 50)
    kept = keep_largest(x, 200)
    scale = F32.type(float(np.abs(x).max()) / 127)
    assert_same(through(x, "topk_int8"), np.round(kept / scale) * scale + 0)


def test_sparseloco():
    x = gradient(150, 128)
    expected = keep_largest_of_tiles(x, 64, 64, 64)
    expected[expected != 0] = bin_means(expected[expected != 0], 4, 6)
    np.testing.assert_allclose(through(x, "sparseloco"), expected, rtol=1e-6)


@each("dtype", [F16, BF16, *FLOAT8])
def test_a_narrow_tensor_is_its_float32_result_rounded_once(dtype):
    x = normal(2000, dtype)
    for codec in ("affine(bits=4)", "sign", "demo", "qsgd(levels=3)", "randk(ratio=0.3)"):
        wide = through(x.astype(F32), codec)
        top = float(ml_dtypes.finfo(dtype).max)
        assert_same(through(x, codec), wide.clip(-top, top).astype(dtype))


@each("method", ["topk", "randk"])
def test_a_ratio_counts_as_it_is_written(method):
    for percent in range(1, 101):
        back = through(np.ones(100, F32), f"{method}(ratio={percent / 100})")
        assert np.count_nonzero(back) == percent
