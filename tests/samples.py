"""The codecs and dtypes that all-methods tests run over, and data to give them."""

import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import gradwire as gw

F64, F32, F16 = (np.dtype(f"f{size}") for size in (8, 4, 2))
BF16 = np.dtype(ml_dtypes.bfloat16)
FLOAT8 = [np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)]
FLOATS = [F64, F32, F16, BF16, *FLOAT8]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
NOT_FLOATS = [np.dtype("c8"), np.dtype("c16"), *INTEGERS, np.dtype(bool)]
DTYPES = FLOATS + NOT_FLOATS

EXACT = ["raw", "lossless"]
SELECTORS = [
    "topk(ratio=0.25)",
    "topk(k=3, chunk=10)",
    "topk(k=4, tile=4)",
    "randk(ratio=0.25)",
    "bernoulli(p=0.5)",
    "threshold(value=0.5)",
]
DETERMINISTIC_QUANTIZERS = [
    "cast(dtype=float16)",
    "cast(dtype=bfloat16)",
    "cast(dtype=float8)",
    "affine(bits=8)",
    "affine(bits=1)",
    "affine(bits=2, block=tensor)",
    "affine(bins=1000, block=32)",
    "affine(bits=4, symmetric=true)",
    "codebook(bits=3)",
    "codebook(bins=4, sigmas=6)",
    "sign(norm=1)",
    "sign(norm=2)",
]
RANDOM_QUANTIZERS = [
    "affine(bits=3, rounding=stochastic)",
    "affine(bits=1, rounding=stochastic)",
    "dither(levels=4)",
    "dither(levels=2, norm=3)",
    "qsgd(levels=2)",
    "natural",
    "natural_dither(levels=4)",
    "natural_dither(levels=6, norm=2)",
    "jointsq(ratio=0.1)",
]
QUANTIZERS = DETERMINISTIC_QUANTIZERS + RANDOM_QUANTIZERS
TRANSFORMED = ["dct(tile=8) + affine(bits=8)", "rotate + sign(norm=1)", "rotate(block=16)", "demo"]
COMPOSED = ["topk_int8", "sparseloco", "randk(ratio=0.5) + natural"]
LAYERED = [
    "lowrank(rank=2)",
    "budget(bytes=600)",
    "budget(error=0.01, effort=3, equalize=true)",
]
LOSSY = SELECTORS + QUANTIZERS + TRANSFORMED + COMPOSED + LAYERED
METHODS = EXACT + LOSSY

INDEX_ENCODINGS = ["auto", "int32", "int64", "delta", "bitmap"]
CODERS = ["auto", "none", "rice", "rans", "zstd", "deflate"]


def roomy(codec):
    """For tests whose headers and exact tensors alone are more than the listed size."""
    return codec.replace("bytes=600", "bytes=4000")


def each(name, values):
    return pytest.mark.parametrize(name, values, ids=lambda value: str(value).replace(" ", ""))


def normal(shape, dtype=F32, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def gradient(rows, columns, dtype=F32, seed=0):
    """A few strong directions and some noise, in rows and columns of uneven scale."""
    rng = np.random.default_rng(seed)
    directions = rng.standard_normal((rows, 3)) @ rng.standard_normal((3, columns))
    scales = np.outer(rng.lognormal(0, 0.5, rows), rng.lognormal(0, 0.5, columns))
    return ((directions + rng.standard_normal((rows, columns))) * scales / 4).astype(dtype)


def any_bits(shape, dtype, seed=0):
    """Every pattern is as likely as any other, NaN payloads and subnormals included."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    size = int(np.prod(shape)) * dtype.itemsize
    data = rng.integers(0, 2 if dtype.kind == "b" else 256, size, dtype=np.uint8)
    return data.view(dtype).reshape(shape)


def through(tensors, codec, **options):
    return gw.decode(gw.encode(tensors, codec, **{"seed": 0, **options}))


def assert_same(found, expected):
    """The same structure, order, dtypes, shapes and bits."""
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list):
        assert isinstance(found, list)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
        return
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    same = found.tobytes() == expected.tobytes()
    assert same, f"found {found!r}, expected {expected!r}"


def relative_error(found, expected):
    """|found - expected|^2 / |expected|^2, over one array or a mapping, at any scale."""
    if isinstance(expected, dict):
        found, expected = (
            np.concatenate([side[name].astype(F64).ravel() for name in expected])
            for side in (found, expected)
        )
    found, expected = found.astype(F64), expected.astype(F64)
    unit = np.abs(expected).max(initial=0)
    if not unit:
        return np.inf if found.any() else 0.0
    return float(np.sum((found / unit - expected / unit) ** 2) / np.sum((expected / unit) ** 2))


@contextmanager
def traced_memory():
    """Afterwards, `.peak` is the most bytes that were held at once, NumPy's included."""
    memory = SimpleNamespace(peak=None)
    tracemalloc.start()
    try:
        yield memory
    finally:
        memory.peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
