"""The calls of `encode` that made the pinned messages."""

import ml_dtypes
import numpy as np

import gradwire as gw

from .common import TOPK, dense, digest, gradient, noise, random_bytes

CODECS = [
    *("lossless", "raw", "natural", "topk_int8", "sparseloco", "demo"),
    *("topk(ratio=0.1)", "topk(k=20)", "topk(k=4, chunk=100)", "topk(ratio=0.1, tile=16)"),
    *("threshold(value=1)", "randk(ratio=0.25)", "randk(k=300)", "bernoulli(p=1)"),
    *(f"cast(dtype={name})" for name in ("float32", "float16", "bfloat16", "float8")),
    *("cast(dtype=float8_e4m3fn)", "cast(dtype=float8_e5m2)"),
    *("affine(bits=1)", "affine(bits=4)", "affine(bits=12, block=64)", "affine(bins=5)"),
    *("affine(bits=8, symmetric=true, block=tensor)", "affine(bits=4, rounding=stochastic)"),
    "affine(bits=4, symmetric=false, rounding=nearest)",
    *("codebook(bits=2)", "codebook(bins=5)", "codebook(bins=4, sigmas=6)"),
    *("dither(levels=4)", "dither(levels=64, norm=2)", "dither(levels=4, norm=inf)"),
    *("qsgd(levels=16)", "natural_dither(levels=8)", "natural_dither(levels=8, norm=2)"),
    *("sign", "sign(norm=1)", "sign(norm=2)", "jointsq(ratio=0.1)"),
    *("dct + affine(bits=4)", "dct(tile=16) + topk(k=32, tile=16)"),
    *("rotate + sign", "rotate(block=256) + affine(bits=3)"),
    *("lowrank(rank=2)", "lowrank(rank=4, effort=2)"),
    *(f"budget(bits=2, effort={effort})" for effort in range(4)),
    *("budget(bits=4, equalize=true)", "budget(bytes=600)", "budget(error=0.001)"),
    *(f"{TOPK} + index({name})" for name in ("auto", "delta", "bitmap", "int32", "int64")),
    "randk(ratio=0.25) + natural + index(seeded)",
    *(
        f"{codec} + coder({name})"
        for codec in (TOPK, "affine(bits=3)")
        for name in ("auto", "none", "rice", "rans", "zstd", "deflate")
    ),
    *(f"lossless + coder({name})" for name in ("rans", "zstd", "deflate")),
    " TopK( Ratio = 10% )+AFFINE(bits=4) ",
]
FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
FLOATS += [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
OTHERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "c8", "c16"]
METADATA = {"step": 7, "note": "naïve", "raw": b"\0\xff", "more": {"list": [0.5, None, True, -1]}}
MATRIX = {"w": gradient("w")}


def _bit_patterns(count):
    dtypes = [np.dtype(one) for one in FLOATS + OTHERS]
    tensors = {one.name: random_bytes(one.name, count * one.itemsize).view(one) for one in dtypes}
    return tensors | {"bool": random_bytes("bool", count) > 127}


def _calls():
    floats = {np.dtype(one).name: gradient("floats", 16, 16).astype(one) for one in FLOATS}
    model = {"w": gradient("model", 16, 24), "b": noise("b", 16), "steps": np.arange(5)}
    moved = {
        "w": model["w"] + noise("move", 16, 24) / 64,
        "b": model["b"],
        "steps": np.arange(1, 6),
    }
    sparse = gw.Sparse(np.arange(100) * 397 % 9001, noise("sparse", 100), (100, 100))
    odd = noise("odd", 64)
    odd[[1, 20, 40, 41]] = np.nan, np.inf, -np.inf, -0.0
    long = np.zeros(3_000_000, np.float32)
    long[::30_011] = noise("long", 100)
    rows = gradient("rows", 96, 96) * np.float32([0, 1, 1 / 16, 0] * 24)[:, None]
    shapes = {"scalar": noise("s"), "empty": noise("e", 0, 3), "é/\n": noise("r", 2, 1, 3, 2, 2)}

    for number, codec in enumerate(CODECS):
        yield f"codec-{number:02}", MATRIX, codec, {}
    for codec in ("raw", "lossless"):
        yield f"bit-patterns-{codec}", _bit_patterns(16), codec, {}
    for codec in ("lossless", TOPK, "budget(bits=6)"):
        name = codec.partition("(")[0]
        yield f"floats-{name}", floats, codec, {}
        yield f"base-{name}", moved, codec, {"base": model, "metadata": METADATA}
        yield f"sparse-{name}", {"s": sparse}, codec, {}
        yield f"nonfinite-{name}", {"odd": odd} | MATRIX, codec, {"nonfinite": "keep"}
    yield "tensor", model["b"], "lossless", {"metadata": METADATA}
    yield "list", list(model.values()), "affine(bits=8)", {}
    yield "list-base", list(moved.values()), "sign", {"base": list(model.values())}
    yield "empty-list", [], "lossless", {}
    yield "empty-mapping", {}, "lossless", {"metadata": {}}
    yield "shapes", shapes, "affine(bits=8)", {}
    yield "rules", model, {"b": "raw", "*": "sign"}, {"version": 1}
    yield "nothing-sent", model, "threshold(value=100)", {}
    yield "segments", long, "affine(bits=4, block=tensor) + coder(zstd)", {}
    yield "row-scales", rows, "budget(bits=2)", {}


CALLS = {name: rest for name, *rest in _calls()}


def encode(name):
    tensors, codec, options = CALLS[name]
    return gw.encode(tensors, codec, seed=1, **options)


def describe(data, base):
    info = gw.inspect(data)
    stored = digest(gw.decode(data, base=base, dense=False))
    whole = digest(gw.decode(data, base=base))
    return {
        "structure": info.structure,
        "base": info.base_digest,
        "tensors": whole,
        "stored": None if stored == whole else stored,
    }


def by_name(tensors):
    if isinstance(tensors, dict):
        return {name: dense(one) for name, one in tensors.items()}
    return dict(enumerate(tensors if isinstance(tensors, list) else [tensors]))
