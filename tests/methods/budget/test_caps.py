"""`budget` and `lowrank`: hard caps on size and error, and warm starts."""

import io
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import (
    BF16,
    CODERS,
    F32,
    F64,
    FLOATS,
    INDEX_ENCODINGS,
    assert_same,
    each,
    gradient,
    normal,
    relative_error,
    through,
    traced_memory,
)

import gradwire as gw


def model(dtype=F32, seed=0):
    return {
        "wide": gradient(48, 200, dtype, seed),
        "conv": gradient(64, 72, dtype, seed + 1).reshape(64, 8, 3, 3),
        "bias": normal(64, dtype, seed),
        "scalar": normal((), dtype, seed),
        "empty": normal((0, 9), dtype),
    }


def odd_matrices():
    x, rng = gradient(64, 96), np.random.default_rng(1)
    rows = np.arange(64)[:, None]
    kinds = {
        "constant": np.full(x.shape, 0.1),
        "rank one": np.outer(x[:, 0], x[0]),
        "identity": np.eye(64, 96),
        "signs": np.sign(normal(x.shape)),
        "few values": np.round(x),
        "one spike": np.eye(1, x.size, 777).reshape(x.shape),
        "spike in noise": x + 1e9 * np.eye(1, x.size, 777).reshape(x.shape),
        "few rows": x * (rows % 16 == 3),
        "last columns": x * (np.arange(96) > 90),
        "scattered": x * (rng.random(x.shape) < 0.02),
        "heavy tails": rng.standard_cauchy(x.shape),
        "rows of every scale": x * 10.0 ** (rows - 32),
        "far from zero": x / 1000 + 1000,
        "ramp": np.arange(x.size),
        "column": x.reshape(-1, 1),
        "two rows": x.reshape(2, -1),
        "noise": normal(x.shape),
    }
    return {name: kind.astype(F32) for name, kind in kinds.items()}


ODD = odd_matrices()


def dense(tensors):
    if isinstance(tensors, dict):
        return {name: dense(x) for name, x in tensors.items()}
    return tensors.to_dense() if isinstance(tensors, gw.Sparse) else tensors


def assert_fits(tensors, cap, rest="", **options):
    """The size is a cap, and 97% of it is used unless nothing was lost. Gives the error."""
    data = gw.encode(tensors, f"budget(bytes={cap}{rest})", **options)
    error = relative_error(gw.decode(data, base=options.get("base")), dense(tensors))
    assert len(data) <= cap
    # Below a kilobyte, 3% is less than one more segment would take.
    assert len(data) >= min(0.97 * cap, cap - 30) or error == 0
    return error


def assert_meets(tensors, error, rest=""):
    data = gw.encode(tensors, f"budget(error={error}{rest})")
    assert relative_error(gw.decode(data), dense(tensors)) <= error
    return len(data)


@each("dtype", FLOATS)
def test_more_bytes_buy_less_error_until_there_is_none(dtype):
    tensors = model(dtype)
    lossless = len(gw.encode(tensors))
    errors = [assert_fits(tensors, cap) for cap in (400, 1500, 6000, lossless * 9 // 10, lossless)]
    assert errors == sorted(errors, reverse=True)
    assert errors[0] < 1 and errors[-1] == 0


@each("dtype", FLOATS)
def test_less_error_costs_more_bytes_but_never_much_more_than_lossless(dtype):
    tensors = model(dtype)
    sizes = [assert_meets(tensors, error) for error in (1, 0.7, 0.1, 0.003, 1e-6, 1e-13, 1e-40, 0)]
    assert sizes[:4] == sorted(set(sizes[:4]))
    assert max(sizes) <= 1.02 * len(gw.encode(tensors))


@each("bits", [0.25, 1, 4])
def test_bits_are_counted_over_the_whole_message(bits):
    tensors = model() | {"counts": np.arange(20)}
    cap = bits * sum(x.size for x in tensors.values()) / 8
    data = gw.encode(tensors, f"budget(bits={bits})", metadata={"note": "x" * 50})
    assert 0.97 * cap <= len(data) <= cap
    assert_same(gw.decode(data)["counts"], tensors["counts"])


def test_an_error_budget_is_nearly_used():
    for error in 0.3, 0.01:
        assert relative_error(through(model(), f"budget(error={error})"), model()) > 0.95 * error


@each("kind", ODD)
def test_degenerate_data_keeps_both_caps(kind):
    for cap in 300, 2000, 9000:
        assert assert_fits(ODD[kind], cap) <= 1
    for error in 0.5, 0.01, 1e-7:
        assert_meets(ODD[kind], error)


@each("dtype", FLOATS)
def test_extreme_scales_keep_both_caps(dtype):
    limits, x = ml_dtypes.finfo(dtype), gradient(40, 64, F64)
    x /= np.abs(x).max()
    tops = limits.max, limits.smallest_normal, 50 * float(limits.smallest_subnormal)
    scaled = {str(n): (x * float(top)).astype(dtype) for n, top in enumerate(tops)}
    for tensors in *scaled.values(), scaled:
        assert assert_fits(tensors, 900) < 0.5
        assert_meets(tensors, 0.02)
        assert_meets(tensors, 0.02, ", equalize=true")


@each("dtype", [F64, F32, BF16])
def test_caps_hold_for_a_difference_and_the_error_is_relative_to_it(dtype):
    base = model(dtype, seed=5)
    tensors = {n: (x.astype(F64) + model(F64)[n] / 30).astype(dtype) for n, x in base.items()}

    def change(tensors):
        return {name: x.astype(F64) - base[name].astype(F64) for name, x in tensors.items()}

    assert assert_fits(tensors, 3000, base=base) < 1e-3
    for error in 0.2, 1e-4:
        back = gw.decode(gw.encode(tensors, f"budget(error={error})", base=base), base=base)
        assert relative_error(change(back), change(tensors)) <= error


def test_caps_hold_for_sparse_input_which_stays_sparse():
    places = np.random.default_rng(0).choice(50_000, 3000, replace=False)
    tensors = {"s": gw.Sparse(places, normal(3000), (100, 500)), "d": gradient(20, 20)}
    for cap in 500, 4000, 12_000:
        assert_fits(tensors, cap)
    assert_meets(tensors, 0.01)
    back = gw.decode(gw.encode(tensors, "budget(bytes=4000)"), dense=False)["s"]
    assert np.isin(back.indices, places).all()


@each("size", [4096 + 63, 20_011])
def test_a_long_vector_with_a_ragged_end_at_any_rate(size):
    """Its body and its end are coded apart, and either may turn out sparse."""
    x = normal(size) ** 3
    x[-2] = 50
    for tensor in x, gw.Sparse(np.arange(size) * 3, x, (3 * size,)):
        for effort in 0, 1:
            for cap in 150, 400, 5000:
                assert assert_fits(tensor, cap, f", effort={effort}") < 1
            assert_meets(tensor, 0.7, f", effort={effort}")


def test_kept_nonfinite_values_count_against_the_size():
    x = gradient(64, 64)
    x[::5, ::7] = np.nan
    data = gw.encode(x, "budget(bytes=1500)", nonfinite="keep")
    back = gw.decode(data)
    assert 0.97 * 1500 <= len(data) <= 1500
    assert (np.isnan(back) == np.isnan(x)).all()
    assert relative_error(np.nan_to_num(back), np.nan_to_num(x)) < 0.1


@each("storage", [*map("coder({})".format, CODERS), *map("index({})".format, INDEX_ENCODINGS)])
def test_the_size_holds_under_any_coder_or_index_encoding(storage):
    for cap in 500, 5000:
        data = gw.encode(model(), f"budget(bytes={cap}) + {storage}")
        assert 0.97 * cap <= len(data) <= cap
        assert relative_error(gw.decode(data), model()) < 1


@st.composite
def small_models(draw):
    dtype, tensors = draw(st.sampled_from([F32, *FLOATS[:4]])), {}
    for n in range(draw(st.integers(1, 4))):
        x = ODD[draw(st.sampled_from(["noise", "signs", "few rows", "rank one", "heavy tails"]))]
        x = x[: draw(st.integers(1, 64)), : draw(st.integers(1, 96))].clip(-50, 50)
        tensors[str(n)] = (x * 10.0 ** draw(st.integers(-3, 3))).astype(dtype)
    return tensors, f", effort={draw(st.integers(0, 3))}, equalize={draw(st.booleans())}"


@settings(max_examples=2 * settings.default.max_examples)
@given(small_models(), st.integers(700, 20_000), st.floats(-9, 0))
def test_both_caps_on_generated_models(case, cap, exponent):
    tensors, options = case
    assert_fits(tensors, cap, options)
    assert_meets(tensors, 10**exponent, options)


@each("codec", ["budget(bytes=1)", "budget(bits=0.001)"])
@each("extra", ["plain", "integers", "metadata", "base", "nan", "no tensors"])
def test_a_size_that_is_too_small_gives_the_true_minimum(codec, extra):
    tensors, options = {
        "plain": (model(), {}),
        "integers": (model() | {"ids": np.arange(9000) ** 3}, {}),
        "metadata": (model(), {"metadata": {"note": "x" * 500}}),
        "base": (model(), {"base": model(seed=1)}),
        "nan": (np.where(ODD["noise"] > 2, np.nan, ODD["noise"]), {"nonfinite": "keep"}),
        "no tensors": ({}, {}),
    }[extra]
    with pytest.raises(gw.BudgetError) as caught:
        gw.encode(tensors, codec, **options)
    minimum = pickle.loads(pickle.dumps(caught.value)).minimum
    assert f"at least {minimum} bytes" in str(caught.value)
    assert len(gw.encode(tensors, f"budget(bytes={minimum})", **options)) == minimum
    with pytest.raises(gw.BudgetError):
        gw.encode(tensors, f"budget(bytes={minimum - 1})", **options)


def test_a_budget_spans_the_tensors_that_its_rule_matches():
    tensors = model() | {"a1": gradient(50, 50), "a2": gradient(60, 60)}
    rules = {"a?": "budget(bytes=1000)", "[wc]*": "budget(error=0.01)", "*": "lossless"}
    data = gw.encode(tensors, rules)
    sizes, back = {t.name: t.size for t in gw.inspect(data).tensors}, gw.decode(data)
    assert 930 <= sizes["a1"] + sizes["a2"] <= 1000
    assert 0.009 < relative_error(back, {name: tensors[name] for name in ("wide", "conv")}) <= 0.01
    assert_same(back["bias"], tensors["bias"])
    for everything in {"*": "budget(bytes=2000)"}, lambda *_: "budget(bytes=2000)":
        assert gw.encode(tensors, everything) == gw.encode(tensors, "budget(bytes=2000)")


def test_a_writer_applies_bits_and_error_to_each_tensor_and_refuses_bytes():
    tensors = {"large": gradient(64, 64), "small": gradient(64, 64, seed=1) / 1000}

    def written(codec):
        stream = io.BytesIO()
        with gw.Writer(stream, codec) as writer:
            for name, x in tensors.items():
                writer.write(name, x)
        return stream.getvalue()

    data = written("budget(bits=2)")
    assert len(data) <= 2048
    assert all(950 < tensor.size <= 1024 for tensor in gw.inspect(data).tensors)
    back = gw.decode(written("budget(error=0.05)"))
    assert all(relative_error(back[name], x) <= 0.05 for name, x in tensors.items())
    with pytest.raises(gw.CodecError, match="bytes"):
        written({"*": "budget(bytes=2000)"})


@each("target", ["bits=2", "error=0.02"])
def test_equalize_gives_small_tensors_the_same_relative_error(target):
    tensors = [gradient(80, 80, seed=n) * F32.type(1000.0**-n) for n in range(3)]
    plain, equal = (
        list(map(relative_error, through(tensors, f"budget({target}{option})"), tensors))
        for option in ("", ", equalize=true")
    )
    assert plain[2] > 0.9
    assert max(equal) < 1.6 * min(equal) < 0.1


def test_every_effort_beats_the_baseline_and_more_effort_pays():
    x = sum(gradient(200, 300, seed=n) / (n + 1) for n in range(4)) + (
        normal((200, 60)) @ normal((60, 300), seed=1) / 20
    )
    errors = [assert_fits(x, x.size // 4, f", effort={effort}") for effort in range(4)]
    assert max(errors) < relative_error(through(x, "affine(bits=2)"), x) / 5
    assert max(errors[2:]) < errors[1] < errors[0]


def test_gaussian_noise_at_two_bits_is_near_its_limit():
    x = normal((400, 400))
    assert 1 / 16 < relative_error(through(x, "budget(bits=2)"), x) <= 0.092


@each("shape", [(1100, 4000), ((1 << 22) + 99,), (2, 1 << 21 | 1)])
def test_a_tensor_of_several_segments_in_a_few_times_its_memory(shape):
    x = np.resize(gradient(257, 4000), shape)
    with traced_memory() as memory:
        data = gw.encode(x, "budget(bits=1)", threads=1)
    assert 0.97 * x.size <= 8 * len(data) <= x.size
    assert memory.peak < 4 * x.nbytes
    assert gw.encode(x, "budget(bits=1)", threads=3) == data
    assert np.sum((gw.decode(data) - x) ** 2) < 0.3 * np.sum(x**2)


@each("dtype", [F64, F32, BF16])
@each("shape", [(60, 90), (90, 6, 10)])
def test_lowrank_is_near_the_truncated_svd(dtype, shape):
    x = gradient(shape[0], 5400 // shape[0], dtype)
    squares = np.linalg.svd(x.astype(F64), compute_uv=False) ** 2
    for rank in 1, 3, 8:
        data = gw.encode(x.reshape(shape), f"lowrank(rank={rank})")
        least = squares[rank:].sum() / squares.sum()
        assert 0.99 * least < relative_error(gw.decode(data).reshape(x.shape), x) < 1.03 * least
        assert gw.inspect(data).tensors[0].layers[0].rank == rank
        assert len(data) < 1.2 * rank * sum(x.shape) + 90
    with pytest.raises(gw.LimitError, match="max_factor_rank"):
        gw.decode(data, limits=gw.Limits(max_factor_rank=7))


@each("kind", ODD)
def test_lowrank_of_degenerate_data_is_near_the_truncated_svd(kind):
    x = ODD[kind]
    squares = np.linalg.svd(x.reshape(len(x), -1).astype(F64), compute_uv=False) ** 2
    error = relative_error(through(x, "lowrank(rank=4)"), x)
    assert error <= 1.05 * squares[4:].sum() / squares.sum() + 1e-5


@each("codec", ["budget(bits=1)", "lowrank(rank=4)"])
def test_a_warm_start_is_saved_and_every_message_decodes_alone(codec):
    steps = [model(seed=0)] * 2 + [model(seed=7)]
    encoder, restored, cold = (gw.Encoder(codec, error_feedback=False) for _ in range(3))
    for tensors in steps[:2]:
        encoder.encode(tensors)
    state = encoder.state_dict()
    restored.load_state_dict(state)
    cold.load_state_dict(state | {"warm": {}})
    data = encoder.encode(steps[2])
    assert restored.encode(steps[2]) == data != cold.encode(steps[2])
    alone = relative_error(through(steps[2], codec), steps[2])
    assert relative_error(gw.decode(data), steps[2]) < 1.25 * alone


@each("codec", ["budget(bits=2)", "budget(error=0.01)", "lowrank(rank=8)"])
@each("turned", [False, True])
def test_a_warm_start_finds_directions_that_the_last_step_lacked(codec, turned):
    """An embedding's gradient has different rows in each step."""
    encoder = gw.Encoder(codec, error_feedback=False)
    for step in range(4):
        x = np.zeros((160, 200), F32)
        x[40 * step : 40 * step + 40] = gradient(40, 200, seed=step)
        x = x.T if turned else x
        data, cold = encoder.encode(x), gw.encode(x, codec)
        assert relative_error(gw.decode(data), x) < 1.5 * relative_error(gw.decode(cold), x)
        assert len(data) < 1.3 * len(cold)


@each("dtype", [F32, BF16])
def test_the_size_holds_at_every_step_with_feedback(dtype):
    encoder = gw.Encoder("budget(bytes=1200)")
    for step in range(12):
        tensors = model(dtype, step) | {"sometimes": normal(99, dtype) * dtype.type(step % 3)}
        assert 0.97 * 1200 <= len(encoder.encode(tensors)) <= 1200


def test_the_mean_over_senders_refuses_low_rank_layers():
    total = gw.Accumulator(ODD["rank one"])
    total.add(gw.encode(ODD["rank one"], "lowrank(rank=1)"))
    with pytest.raises(gw.InputError, match="low-rank"):
        total.mean(over="senders")
