"""`Accumulator`: weighted sums that are exact, repeatable, and all or nothing."""

import numpy as np
import pytest
from samples import (
    BF16,
    F16,
    F32,
    F64,
    FLOATS,
    METHODS,
    assert_same,
    each,
    gradient,
    normal,
    traced_memory,
)

import gradwire as gw


def accumulated(like, *messages, weights=None, **options):
    total = gw.Accumulator(like, **options)
    for n, tensors in enumerate(messages):
        data = tensors if isinstance(tensors, bytes) else gw.encode(tensors)
        total.add(data, weights[n] if weights else 1)
    return total


@each("dtype", [F64, F32, F16, BF16])
def test_any_mix_of_codecs_gives_the_bits_of_decoding_and_adding_in_order(dtype):
    wide = F64 if dtype == F64 else F32
    total, expected = gw.Accumulator(np.empty((30, 20), dtype)), np.zeros((30, 20), wide)
    weights = np.random.default_rng(0).uniform(0, 3, len(METHODS))
    for seed, (codec, weight) in enumerate(zip(METHODS, weights, strict=True)):
        data = gw.encode(gradient(30, 20, dtype, seed), codec, seed=seed)
        total.add(data, weight)
        expected += wide.type(weight) * gw.decode(data).astype(wide)
    assert_same(total.sum(), expected)
    assert_same(total.mean(), (expected / wide.type(sum(weights))).astype(dtype))
    assert (total.count, total.weight) == (len(METHODS), sum(weights))


def test_results_have_the_structure_and_kind_of_like(torch):
    like = {dtype.name: normal((2, 3), dtype) for dtype in FLOATS}
    like |= {"scalar": normal(()), "empty": normal((0, 2)), "count": np.array(3)}
    like |= {"complex": normal(6).view("c8"), "wide complex": normal(6, F64).view("c16")}
    for over in ("all", "senders"):
        assert_same(accumulated(like, like, like).mean(over), like)
    tensors = [torch.ones(3, dtype=torch.bfloat16), torch.tensor(4)]
    torch.testing.assert_close(accumulated(tensors, tensors).mean(), tensors)
    assert accumulated(tensors, tensors).sum()[0].dtype == torch.float32


def test_the_mean_over_senders_counts_only_those_with_a_value():
    explicit_zero = gw.Sparse([0, 1], np.array([0, 8], F32), (4,))
    messages = np.array([1, 2, 0, 0], F32), np.array([4, 0, 0, 5], F32), explicit_zero
    total = accumulated(messages[0], *messages, weights=[1, 2, 5])
    assert total.mean(over="senders").tolist() == [3, 7, 0, 5]
    assert total.mean().tolist() == [9 / 8, 42 / 8, 0, 10 / 8]


def test_a_complex_entry_counts_each_sender_once():
    messages = np.array([2, 2 + 2j, 0], "c8"), gw.Sparse([0, 1], np.array([4j, 0], "c8"), (3,))
    total = accumulated(messages[0], *messages)
    assert total.mean(over="senders").tolist() == [1 + 2j, 2 + 2j, 0]


@each("codec", ["demo", "rotate + sign"])
def test_the_mean_over_senders_refuses_layers_that_touch_every_entry(codec):
    like = {"w": gradient(40, 40)}
    total = accumulated(like, gw.encode(like, codec), like)
    with pytest.raises(gw.InputError, match="'w'"):
        total.mean(over="senders")
    total.reset()
    total.add(gw.encode(like))
    assert_same(total.mean(over="senders"), like)


def test_integers_and_bools_take_their_maximum():
    first = [np.array([2**53 + 1, -9]), np.array([True, False]), np.array(1, np.uint8)]
    second = [np.array([5, -7]), np.array([False, False]), np.array(255, np.uint8)]
    total = accumulated(first, first, second, weights=[0, 2])
    expected = [np.array([2**53 + 1, -7]), first[1], second[2]]
    assert_same(total.sum(), expected)
    assert_same(total.mean(), expected)


@each("scale", [1.0, 1e30, 1e-30])
def test_max_norm_clips_each_message_as_a_whole(scale):
    def message(a, b):
        return {"a": np.array([a * scale], F32), "b": np.array([b * scale]), "n": np.array(1000)}

    messages = message(30, 40), message(0.6, 0.8), message(0, 0)
    total = accumulated(messages[0], *messages, weights=[2, 1, 1], max_norm=5 * scale).sum()
    np.testing.assert_allclose([*total["a"], *total["b"]], [6.6 * scale, 8.8 * scale], rtol=1e-6)
    assert total["n"] == 1000


@each("weight", [1e-200, 1e-40, 1e-17, 0.1, 0.7, 1e30, 1e60])
@each("value", [1e-37, 1e-28, 1, float(np.finfo(F32).max)])
def test_the_mean_of_equal_messages_is_their_value_at_any_scale(weight, value):
    x = np.array([value, -value], F32)
    total = accumulated(x, x, x, weights=[weight, weight / 3])
    for over in ("all", "senders"):
        np.testing.assert_allclose(total.mean(over), x, rtol=1e-6)


def test_the_mean_of_the_largest_values_is_finite():
    for dtype in (F32, F64):
        x = np.array([np.finfo(dtype).max])
        for weight in np.linspace(0.01, 0.2, 30):
            total = accumulated(x, x, x, weights=[weight, 0.07])
            assert np.isfinite([total.mean(), total.mean("senders")]).all()


def test_a_refused_message_leaves_everything_as_it_was():
    def message(last):
        return {"a": normal(100), "n": np.array(last.size + 5), "z": last}

    like, huge = message(normal(3, F64)) | {"n": np.array(0)}, np.full(3, 1e308)
    total = accumulated(like, like | {"z": huge})
    before = total.sum(), total.mean("senders"), total.count, total.weight
    good = gw.encode(message(normal(3, F64)), "demo")
    for data, error in (
        (good[:-1], gw.TruncatedError),
        (good[:-1] + bytes([good[-1] ^ 1]), gw.CorruptError),
        (good + b"\0", gw.CorruptError),
        (gw.encode(message(normal(4, F64))), gw.MismatchError),
        (gw.encode(message(normal(3, F32))), gw.MismatchError),
        (gw.encode(list(like.values())), gw.MismatchError),
        (gw.encode(like, base=like), gw.MismatchError),
        (gw.encode(message(np.array([1, 2, np.nan]))), gw.NonFiniteError),
        (gw.encode(message(np.array([1, 2, np.inf])), "demo", nonfinite="keep"), gw.NonFiniteError),
        (gw.encode(message(huge)), gw.NonFiniteError),
    ):
        with pytest.raises(error):
            total.add(data)
    for weight in (-1, np.nan, np.inf, "1"):
        with pytest.raises(gw.InputError):
            total.add(good, weight)
    assert_same([total.sum(), total.mean("senders")], list(before[:2]))
    assert (total.count, total.weight) == before[2:]


def test_there_is_no_mean_without_weight():
    x = normal(3)
    for total in accumulated(x), accumulated(x, x, weights=[0]):
        assert not total.sum().any()
        with pytest.raises(gw.InputError):
            total.mean()


def test_results_do_not_alias_the_sums():
    like = [normal(3), np.arange(3)]
    total = accumulated(like, like)
    for result in total.sum() + total.mean():
        result[:] = 9
    assert_same(total.sum(), like)


def test_a_sparse_message_costs_memory_in_proportion_to_its_entries():
    x = gw.Sparse(np.arange(0, 1 << 22, 4096), normal(1024), (1 << 22,))
    total, data = gw.Accumulator(x), gw.encode(x, "affine(bits=8)")
    with traced_memory() as memory:
        for _ in range(64):
            total.add(data)
    assert memory.peak < 1 << 17


def test_a_weight_may_be_an_array_of_no_dimensions():
    x = normal(5)
    total = gw.Accumulator(x)
    total.add(gw.encode(x), np.array(2))
    for weight in 10**400, np.ones(1), np.array(np.nan):
        with pytest.raises(gw.InputError, match="weight"):
            total.add(gw.encode(x), weight)
    assert_same(total.sum(), 2 * x)
