"""What `budget` promises on every kind of data, over seeded examples of each."""

import numpy as np
import pytest
from hypothesis import settings
from kinds import KINDS, generated, matrix, stack
from samples import BF16, F16, F32, F64, FLOAT8, METHODS, each, relative_error

import gradwire as gw

DTYPES = [F32, BF16, F32, F64, F32, F16, FLOAT8[0]]
# One example of each dtype; `--hypothesis-profile=thorough` takes 25 times as many.
SEEDS = range(len(DTYPES) * settings.default.max_examples // 40)
RIVALS = [
    *(codec for codec in METHODS if "budget" not in codec),
    *("topk(ratio=0.002)", "topk(ratio=0.01) + affine(bits=8)", "topk(ratio=0.05) + sign(norm=1)"),
    *("affine(bits=2)", "affine(bits=12)", "affine(bits=8, symmetric=true, block=tensor)"),
    *("codebook(bits=1)", "codebook(bits=4)", "cast(dtype=float32)"),
    *("lowrank(rank=1)", "lowrank(rank=4)", "lowrank(rank=16)"),
]
# Errors below this are float32's own rounding.
ROUNDING = 1e-13


def examples(kind):
    for seed in SEEDS:
        yield seed, generated(kind, seed, DTYPES[seed % len(DTYPES)])


def error_within(tensors, size):
    data = gw.encode(tensors, f"budget(bytes={size})", threads=1)
    assert len(data) <= size
    return relative_error(gw.decode(data), tensors)


def least_size(tensors):
    with pytest.raises(gw.BudgetError) as caught:
        gw.encode(tensors, "budget(bytes=1)")
    return caught.value.minimum


@each("kind", KINDS)
def test_more_bytes_never_raise_the_error_by_more_than_a_tenth(kind):
    for seed, tensors in examples(kind):
        least = 1
        for size in np.geomspace(least_size(tensors), len(gw.encode(tensors)), 40).round():
            error = error_within(tensors, int(size))
            assert error <= min(1, 1.1 * least + ROUNDING), (seed, size)
            least = min(least, error)
        assert error == 0


@each("kind", KINDS)
def test_no_other_codec_has_much_less_error_in_its_own_size(kind):
    for seed, tensors in examples(kind):
        for rival in RIVALS:
            data = gw.encode(tensors, rival, seed=0)
            error = relative_error(gw.decode(data), tensors)
            assert error_within(tensors, len(data)) <= 1.25 * error + ROUNDING, (seed, rival)


@each("kind", ["sparse", "few rows"])
@each("error", [0.3, 0.01, 1e-4])
def test_a_dense_array_costs_little_more_than_its_entries(kind, error):
    for seed in SEEDS:
        x = matrix(np.random.default_rng(seed), kind, (300, 200)).astype(DTYPES[seed % 6])
        places = np.flatnonzero(x)
        entries = gw.Sparse(places, x.ravel()[places], x.shape)
        sizes = [len(gw.encode(one, f"budget(error={error})")) for one in (x, entries)]
        assert sizes[0] <= 1.1 * sizes[1], seed


@each("error", [0.3, 0.01, 1e-4])
def test_a_stack_costs_little_more_than_its_matrices_apart(error):
    for seed in SEEDS:
        x = stack(np.random.default_rng(seed)).astype(DTYPES[seed % 6])
        sizes = [len(gw.encode(one, f"budget(error={error})")) for one in (x, list(x))]
        assert sizes[0] <= 1.1 * sizes[1], seed


@each("codec", ["bits=0.5", "bits=0.1", "bytes=330"])
def test_every_residual_stays_bounded_under_equalize(codec):
    """At 330 bytes only some of the tensors can be sent in one message."""
    rng = np.random.default_rng(0)
    kinds = ["noise", "sparse", "few rows", "offset", "low rank", "heavy tails"]
    scales = 10.0 ** rng.uniform(-6, 2, len(kinds))
    encoder, sent, squares = gw.Encoder(f"budget({codec}, equalize=true)"), [], []
    for _ in range(240):
        tensors = {
            kind: (matrix(rng, kind, (48, 160)) * scale).astype(F32)
            for kind, scale in zip(kinds, scales, strict=True)
        }
        tensors |= {"scalar": F32.type(1), "bias": (1 + rng.standard_normal(64) / 3).astype(F32)}
        sent.append([x.any() for x in gw.decode(encoder.encode(tensors)).values()])
        squares.append([np.sum(np.square(x, dtype=F64)) for x in encoder.residuals.values()])
    sent, squares = np.array(sent), np.array(squares)
    if codec == "bytes=330":
        assert not sent.all(1).any()
        assert all(sent[start : start + 8].any(0).all() for start in range(len(sent) - 8))
    else:
        assert sent.all()
        # Were nothing sent, noise would grow twofold from the first half to the second, and a
        # constant fourfold.
        assert (squares[120:].max(0) <= 1.6 * squares[:120].max(0)).all()
