"""SIMD level, thread count and the CPU's floating-point mode change no byte and no value."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from samples import (
    BF16,
    CODERS,
    DTYPES,
    F16,
    F32,
    F64,
    FLOAT8,
    FLOATS,
    INDEX_ENCODINGS,
    METHODS,
    any_bits,
    assert_same,
    each,
    gradient,
    normal,
)

import gradwire as gw
from gradwire._kernels import LEVELS, native, use_simd

# An odd size past 2^20, so that most methods need several segments and every loop has a tail.
LONG = gradient(1031, 1051)


@pytest.fixture(autouse=True)
def restore_level():
    level = gw.simd_level()
    yield
    use_simd(level)


def assert_all_agree(work):
    """Runs `work(threads)` at each level with one thread, and then with three."""
    use_simd("portable")
    expected = work(1)
    for level, threads in [*((level, 1) for level in LEVELS[1:]), (LEVELS[-1], 3)]:
        use_simd(level)
        assert gw.simd_level() == level
        assert_same(work(threads), expected)


def both_ways(tensors, codec, threads, base=None):
    data = gw.encode(tensors, codec, seed=0, threads=threads, base=base)
    return [np.frombuffer(data, np.uint8), *gw.decode(data, threads=threads, base=base)]


@each("codec", METHODS)
def test_every_method(codec):
    codec = codec.replace("bytes=600", "bits=1")
    tensors = [LONG, *(gradient(131, 257, dtype) for dtype in (F64, F16, BF16, FLOAT8[0]))]
    tensors += [normal(size) for size in (1, 15, 33, 127, 1025)]
    assert_all_agree(lambda threads: both_ways(tensors, codec, threads))


@each("coder", CODERS[:4])
@each("index", INDEX_ENCODINGS)
def test_every_encoding_and_coder_over_several_segments(index, coder):
    codec = f"threshold(value=0.2) + affine(bits=11) + index({index}) + coder({coder})"
    assert gw.inspect(gw.encode(LONG, codec)).tensors[0].layers[0].segments > 1
    assert_all_agree(lambda threads: both_ways([LONG], codec, threads))


@each("coder", ["none", "rans"])
def test_every_code_width(coder):
    rules = {str(n): f"affine(bits={n + 1}, block=1000) + coder({coder})" for n in range(16)}
    assert_all_agree(lambda threads: both_ways([LONG[:80]] * 16, rules, threads))


@each("shape", [(700, 3001), (3001, 700)])
def test_a_matrix_large_enough_to_be_cut_into_bands(shape):
    x = gradient(*shape)

    def work(threads):
        encoder = gw.Encoder("budget(bits=0.5)", threads=threads)
        data = [encoder.encode(x) for _ in range(2)][-1]
        return [
            np.frombuffer(data, np.uint8),
            gw.decode(data, threads=threads),
            encoder.residuals[0],
        ]

    assert_all_agree(work)


def near(found, p, q, share):
    """Whether `found` is p @ q, to a share of what the lengths of their lines allow."""
    bound = share * np.outer(np.linalg.norm(p, axis=1), np.linalg.norm(q, axis=0))
    return (abs(found - p.astype(F64) @ q) <= bound).all()


@each("shape", [(1, 1, 1), (5, 129, 300), (288, 257, 7), (32, 128, 48), (50, 3, 49)])
@each("turned", [False, True])
def test_a_product_is_near_the_exact_one(shape, turned):
    height, inner, width = shape
    p, q = normal((height, inner)), normal((inner, width), seed=1)

    def work(threads):
        out = np.empty((height, width), F32)
        native.matmul(p, q.T.copy() if turned else q, turned, inner, out)
        return [out]

    assert near(*work(1), p, q, 1e-6)
    assert_all_agree(work)


@each("shape", [(1, 1, 1), (5, 129, 300), (37, 257, 130), (32, 128, 256), (60, 112, 49)])
@each("turned", [False, True])
@each("flat", [False, True])
def test_the_products_of_a_power_step_whatever_the_scale_of_a_direction(shape, turned, flat):
    """Flat lines bring the integer sums nearest to overflowing."""
    rank, height, length = shape
    start, wide = (normal(sides) * (not flat) + flat for sides in (shape[:2], shape[1:]))
    start *= np.logspace(-4, 4, rank, dtype=F32)[:, None]
    multiplier = native.POWER_NORM / (native.POWER_RUN**0.5 * float(abs(wide).max()))
    stored = wide.T.copy() if turned else wide

    def work(threads):
        outs = [np.empty(sides, F32) for sides in ((length, rank), (rank, height), (rank, rank))]
        scratch = np.full(native.power_step_scratch(height, rank), np.nan, F32)
        native.power_step(stored, stored.shape[1], turned, multiplier, start, *outs, scratch)
        return outs

    (longs, back, gram), scaled = work(1), wide * (multiplier / native.POWER_NORM)
    assert near(longs.T, start, scaled, 1e-3)
    assert near(back, longs.T, scaled.T, 1e-3)
    assert near(gram, longs.T, longs, 1e-3)
    assert_all_agree(work)


@each("size", [1, 2, 17, 64])
@each("fall", [0, 1, 12])
def test_eigenvectors_are_orthonormal_and_nearly_diagonalize(size, fall):
    basis = np.linalg.qr(normal((size, size), F64))[0]
    matrix = (basis * np.logspace(0, -fall, size) @ basis.T).astype(F32)

    def work(threads):
        values, vectors = np.empty(size, F32), np.empty_like(matrix)
        native.eigenvectors(matrix, values, vectors, np.empty_like(matrix))
        return [values, vectors]

    values, vectors = work(1)
    assert abs(vectors @ vectors.T - np.eye(size)).max() < 1e-5
    bound = 0.02 * np.sqrt(abs(np.outer(values, values))) + 1e-6
    assert (abs(vectors @ matrix @ vectors.T - np.diag(values)) < bound).all()
    assert_all_agree(work)


@each("tile", [16, 32, 64])
def test_every_fast_dct(tile):
    tensors = [gradient(131, 257, dtype) for dtype in (F32, F64)]
    assert_all_agree(lambda threads: both_ways(tensors, f"dct(tile={tile})", threads))


@each("apart", [63, 64, 128])
def test_common_and_rare_bytes_whose_low_bits_may_agree(apart):
    rng = np.random.default_rng(0)
    x = (rng.geometric(0.25, 50_001).clip(0, 40) + apart * (rng.random(50_001) < 0.02)).astype("u1")
    assert_same(gw.decode(gw.encode(x)), x)
    assert_all_agree(lambda threads: both_ways([x], "lossless", threads))


def test_every_dtype_exactly_and_as_a_difference():
    tensors = [any_bits(70_001, dtype) for dtype in DTYPES]
    tensors += [LONG.astype(dtype) for dtype in FLOATS] + [LONG * (LONG > 1)]
    base = [np.roll(x, 1) for x in tensors]
    assert_all_agree(lambda threads: both_ways(tensors, "lossless", threads))
    assert_all_agree(lambda threads: both_ways(tensors, "lossless", threads, base))


@each("codec", ["topk(ratio=0.6) + qsgd(levels=99)", "sign(norm=2)", "demo"])
def test_feedback_and_accumulation(codec):
    def work(threads):
        encoder = gw.Encoder(codec, seed=0, decay=0.9, threads=threads)
        total = gw.Accumulator(LONG, max_norm=100, threads=threads)
        for weight in (0.3, 1.7):
            total.add(encoder.encode(LONG), weight)
        return [encoder.residuals[0], total.mean(), np.array(encoder.stats.total.error)]

    assert_all_agree(work)


@each("codec", METHODS)
def test_flushing_denormals(codec, torch):
    tensors = [normal(300, F16) / F16.type(30_000), normal(300) * (normal(300, seed=1) > 0)]
    for dtype, scale in (F32, 1e-40), (F32, 1e-37), (BF16, 1e-39), (F64, 1e-310):
        tensors.append((gradient(20, 20, F64) * scale * (normal((20, 20)) > -1)).astype(dtype))
    base = [x[::-1] for x in tensors]

    def work():
        encoder, total = gw.Encoder(codec, seed=0), gw.Accumulator(tensors, max_norm=1e9)
        for weight in (1, 2):
            total.add(encoder.encode(tensors), weight)
        results = both_ways(tensors, codec, 1) + both_ways(tensors, codec, 1, base)
        return results + list(encoder.residuals.values()) + total.sum() + total.mean()

    expected = work()
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush denormals")
    try:
        found = work()
        still_flushing = np.array([1e-30], F32) * F32.type(1e-10) == 0
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing
    assert_same(found, expected)


def test_callers_on_several_threads_do_not_disturb_each_other():
    codecs = ["lossless", "topk_int8", "rotate + natural", "codebook(bits=4)"] * 2
    expected = [both_ways([LONG], codec, 1) for codec in codecs[:4]] * 2
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda codec: both_ways([LONG], codec, 2), codecs)), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_threads_survive_a_fork():
    expected = gw.encode(LONG, threads=2)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(gw.encode(LONG, threads=2) != expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_the_environment_forces_a_level():
    def run(level):
        command = [sys.executable, "-c", "import gradwire; print(gradwire.simd_level())"]
        environment = os.environ | {"GRADWIRE_SIMD": level}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert run("portable").stdout.strip() == "portable"
    assert "GRADWIRE_SIMD is 'mmx'" in run("mmx").stderr
