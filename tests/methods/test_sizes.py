"""Messages are as small as promised: framing, positions, entropy coding and whole methods."""

import math

import numpy as np
import pytest
from samples import BF16, F32, F64, each, gradient, normal, traced_memory

import gradwire as gw


def only_tensor(data):
    (tensor,) = gw.inspect(data).tensors
    return tensor


@each("shape", [(), (1,), (1000,), (64, 3, 7, 7), (300, 400)])
def test_at_most_48_bytes_surround_a_tensor(shape):
    x = normal(shape)
    assert len(gw.encode(x, "raw")) - x.nbytes <= 48


def test_each_further_tensor_costs_about_24_bytes_and_its_name():
    tensors = {f"layer.{n}.weight": normal((16, 16)) for n in range(100)}
    payload = sum(len(name) + x.nbytes for name, x in tensors.items())
    assert len(gw.encode(tensors, "raw")) - payload <= 48 + 99 * 24


@each("density", [0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3])
def test_delta_is_within_2_percent_of_the_bound_on_uniform_positions(density):
    d = 1 << 21
    places = np.flatnonzero(np.random.default_rng(0).random(d) < density)
    k = places.size
    data = gw.encode(gw.Sparse(places, np.ones(k, np.uint8), (d,)), "raw + index(delta)")
    bound = (math.lgamma(d + 1) - math.lgamma(k + 1) - math.lgamma(d - k + 1)) / math.log(2)
    assert 8 * only_tensor(data).index_bytes <= 1.02 * bound


@each("kind", ["narrow", "wide", "geometric", "biased bit", "rare", "ten bits"])
def test_rans_is_within_1_percent_of_the_entropy(kind):
    rng, n = np.random.default_rng(0), 1 << 18
    symbols = {
        "narrow": lambda: rng.normal(8, 1, n).round(),
        "wide": lambda: rng.normal(128, 30, n).round().clip(0, 255),
        "geometric": lambda: rng.geometric(0.3, n),
        "biased bit": lambda: rng.random(n) < 0.1,
        "rare": lambda: (rng.random(n) < 0.05) * rng.integers(1, 8, n),
        "ten bits": lambda: rng.normal(512, 60, n).round(),
    }[kind]().astype(int)

    class Given(gw.Quantizer):
        def quantize(self, values, context):
            return np.arange(symbols.max() + 1), symbols

    data = gw.encode(symbols.astype(F32), Given() + "coder(rans)")
    assert (gw.decode(data) == symbols).all()
    counts = np.unique(symbols, return_counts=True)[1]
    table = 4 * (symbols.max() + 1)
    assert 8 * (only_tensor(data).value_bytes - table) <= 1.01 * np.sum(
        counts * np.log2(n / counts)
    )


@each("size", [3, 40, 700, 20_000])
@each("codec", ["topk(ratio=0.05) + affine(bits=8)", "threshold(value=0.1) + sign", "lossless"])
def test_the_default_coder_and_encoding_are_as_small_as_any(codec, size):
    x = gradient(size, 10)
    others = [f"coder({name})" for name in ("none", "rice", "rans")]
    others += [f"index({name})" for name in ("int32", "delta", "bitmap")]
    least = min(len(gw.encode(x, f"{codec} + {other}")) for other in others)
    assert len(gw.encode(x, codec)) <= 1.01 * least + 4


def test_sparseloco_spends_at_most_nine_and_a_half_bits_an_entry():
    """Uniform positions at a density of 1/64 alone take 7.4 bits each."""
    x = normal((1024, 512))
    assert 8 * len(gw.encode(x, "sparseloco")) <= 9.5 * x.size / 64


def test_sign_spends_a_bit_on_a_value():
    assert 8 * len(gw.encode(normal(100_000), "sign(norm=1)")) <= 1.01 * 100_000


def test_randk_sends_only_seeds_for_positions():
    tensor = only_tensor(gw.encode(np.ones(3 << 20, F32), "randk(ratio=0.01)"))
    assert tensor.index_bytes == 8 * tensor.layers[0].segments == 24


@pytest.mark.parametrize(("dtype", "bits"), [(F32, 9), (F64, 12)])
def test_natural_spends_at_most_a_sign_and_an_exponent(dtype, bits):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    exponents = rng.integers(limits.minexp + 1, limits.maxexp - 1, 100_000)
    x = np.ldexp(rng.choice([-0.7, 0.7], exponents.size), exponents).astype(dtype)
    assert 8 * len(gw.encode(x, "natural")) <= 1.01 * bits * x.size


def test_lossless_finds_exponents_and_sparsity_by_itself():
    x = normal(100_000)
    assert len(gw.encode(x)) < 0.85 * x.nbytes
    assert len(gw.encode(x.astype(BF16))) < 0.68 * x.size * 2
    assert len(gw.encode(np.where(x > 2.33, x, 0))) < 0.012 * x.nbytes
    assert len(gw.encode(np.zeros(1 << 20))) <= 48


def test_a_lossless_difference_is_small_when_little_changed():
    base = normal(100_000)
    assert len(gw.encode(base, base=base)) < 100
    assert len(gw.encode(base * F32.type(1 + 1e-6), base=base)) < 0.15 * base.nbytes


@each("codec", ["affine(bits=8)", "topk(ratio=0.001)", "lossless", "cast(dtype=float8)"])
def test_scratch_memory_is_far_below_the_size_of_the_tensor(codec):
    class Discard:
        def write(self, data):
            pass

    x = np.tile(normal(1 << 16, BF16), 1 << 8)
    with traced_memory() as memory:
        gw.save(Discard(), x, codec, threads=1)
    assert memory.peak < x.nbytes / 4
    data = gw.encode(x, codec)
    with traced_memory() as memory:
        gw.verify(data)
        gw.decode(data, out=x, threads=1)
    assert memory.peak < x.nbytes / 4
