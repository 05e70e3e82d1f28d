"""Unbiased methods have no bias and stay inside omega, by statistics that catch a biased one."""

import math

import numpy as np
import pytest
from samples import F32, F64, METHODS, each, normal, through

import gradwire as gw

X = np.concatenate([normal(20, F64) * np.exp(normal(20, F64, 1)), [0, 1, -1, 0.004]])
DRAWS = 1200

UNBIASED = [
    "randk(k=6)",
    "bernoulli(p=0.3)",
    "affine(bits=1, rounding=stochastic)",
    "affine(bins=3, rounding=stochastic, block=tensor)",
    "affine(bits=3, rounding=stochastic, block=8)",
    "affine(bits=2, rounding=stochastic, symmetric=true)",
    "dither(levels=3)",
    "dither(levels=4, norm=1)",
    "dither(levels=2, norm=3)",
    "qsgd(levels=1)",
    "qsgd(levels=16)",
    "natural",
    "natural_dither(levels=1)",
    "natural_dither(levels=4, norm=2)",
    "natural_dither(levels=12)",
    "randk(ratio=0.5) + natural",
    "bernoulli(p=0.5) + qsgd(levels=2)",
    "rotate + qsgd(levels=2)",
    "dct(tile=8) + randk(k=8)",
]


def draws(x, codec):
    """Each tensor of a message has randomness of its own."""
    return np.array(through([x] * DRAWS, codec), F64)


def shows_bias(samples, x):
    """Whether any value's mean, or the mean gain along x, is over 4.5 standard errors out."""
    errors = samples - x
    errors = np.column_stack([errors, errors @ x / np.linalg.norm(x)])
    # A value that rarely moves may not have moved yet, so allow for a few unseen moves.
    unseen = 4 * np.abs(errors[:, :-1]).max() / len(errors)
    return bool((np.abs(errors.mean(0)) > 4.5 * errors.std(0) / len(errors) ** 0.5 + unseen).any())


@pytest.mark.parametrize(
    ("codec", "dtype"),
    [(codec, F32) for codec in UNBIASED] + [(codec, F64) for codec in UNBIASED[2::3]],
    ids=str,
)
def test_unbiased_and_inside_omega(codec, dtype):
    x = X.astype(dtype).astype(F64)
    samples = draws(x.astype(dtype), codec)
    assert not shows_bias(samples, x)
    errors = np.sum((samples - x) ** 2, axis=1) / np.sum(x**2)
    omega = gw.Codec.parse(codec).omega(x.size)
    assert errors.mean() <= omega + 4 * errors.std() / DRAWS**0.5
    # The same statistic sees through a variant that moves a quarter of the way to zero.
    assert shows_bias(0.75 * samples, x)


@each("codec", ["affine(bits=3, block=8)", "affine(bits=1)", "rotate + sign", "randk(k=20) + sign"])
def test_the_statistic_catches_biased_rounding(codec):
    assert shows_bias(draws(X, codec), X)


@each("codec", ["natural", "dither(levels=3)", "natural_dither(levels=3)", "jointsq(ratio=0.0625)"])
@each("dtype", [F32, F64])
def test_rounding_is_unbiased_to_a_part_in_a_thousand(codec, dtype):
    pattern = np.array([1, 0.7, -0.3, 0.04, -0.9], dtype)
    repeats = 1 << 17
    back = through(np.tile(pattern, repeats), codec).reshape(repeats, -1).astype(F64)
    # jointsq leaves out the smallest values to pay for the largest; those it sends are unbiased.
    sent = back.any(0)
    assert sent.sum() >= 3
    allowed = 4.5 * back.std(0) / repeats**0.5 + 1e-6
    assert (np.abs(back.mean(0) - pattern) <= allowed)[sent].all()


@each("codec", ["natural", "qsgd(levels=700)", "affine(bits=2, rounding=stochastic)"])
def test_segments_and_neighbours_round_independently(codec):
    x = np.full(1 << 19, 0.7, F32)
    x[::256], x[1::256] = 1, -1
    errors = (through(x, codec) - x).reshape(2, -1, 256)[..., 2:].reshape(2, -1)
    for pair in errors, (errors[0, 1:], errors[0, :-1]):
        assert abs(np.corrcoef(*pair)[0, 1]) < 0.01


def test_randk_takes_exactly_k_uniform_positions_across_its_spans():
    d, k = (5 << 19) + 3, 50_000
    for given in (k, d - k):
        data = gw.encode(np.ones(d, F32), f"randk(k={given})", seed=0)
        back = gw.decode(data, dense=False)
        assert back.indices.size == given
        assert (back.values == F32.type(d / given)).all()
        counts = np.bincount(back.indices * 10 // d)
        assert np.abs(counts - given / 10).max() < 4.5 * (k / 10) ** 0.5


def test_randk_of_a_sparse_tensor_is_randk_of_the_dense_one():
    places = np.arange(0, 3 << 20, 1001)
    x = gw.Sparse(places, normal(places.size), (3 << 20,))
    assert (through(x, "randk(ratio=0.02)") == through(x.to_dense(), "randk(ratio=0.02)")).all()


def test_natural_gives_neighbouring_powers_of_two():
    least = np.finfo(F32).smallest_normal
    x = np.concatenate([normal(1000) * 1000, [0, 4], np.full(1000, least / 4)]).astype(F32)
    back = through(x, "natural")
    low = np.ldexp(np.sign(x), np.frexp(x)[1] - 1)
    assert ((back == low) | (back == 2 * low))[:1000].all()
    assert back[1000:1002].tolist() == [0, 4]
    assert set(back[1002:]) == {0, least}


@pytest.mark.parametrize(
    ("codec", "omega"),
    [
        ("lossless", 0),
        ("randk(ratio=0.01)", 99),
        ("bernoulli(p=0.25)", 3),
        ("qsgd(levels=10)", min(10_000 / 100, 100 / 10)),
        ("qsgd(levels=200)", min(10_000 / 200**2, 100 / 200)),
        ("natural", 1 / 8),
        ("natural_dither(levels=9, norm=2)", 1 / 8 + (100 / 256) ** 2),
        ("natural_dither(levels=2, norm=1)", 1 / 8 + 5000),
        ("rotate + randk(k=100) + qsgd(levels=20)", 100 * (1 + 100 / 400) - 1),
    ],
)
def test_omega_is_the_published_bound(codec, omega):
    assert math.isclose(gw.Codec.parse(codec).omega(10_000), omega)


def test_biased_methods_report_no_omega():
    biased = ("topk", "threshold", "cast", "codebook", "sign", "jointsq", "budget", "lowrank")
    for text in METHODS:
        codec = gw.Codec.parse(text)
        nearest = "affine" in str(codec) and "stochastic" not in text
        assert (codec.omega(100) is None) == (nearest or any(word in str(codec) for word in biased))
