"""`Accumulator`: weighted sums that are exact, repeatable, and all or nothing."""

import weakref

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


def storages(torch, like, **options):
    """An accumulator on the host, and three on a device: small, sparse, and as on a GPU."""
    dense = gw.decode(gw.encode(like), framework="torch")
    return [
        gw.Accumulator(dense, **options),
        gw.Accumulator(dense, on_device=True, **options),
        gw.Accumulator({k: t.to_sparse(1) for k, t in dense.items()}, on_device=True, **options),
        gw.Accumulator({k: t.to("meta") for k, t in dense.items()}, on_device=True, **options),
    ]


def assert_all_equal(torch, results):
    for other in results[1:]:
        dense = {name: tensor.to_dense() for name, tensor in other.items()}
        torch.testing.assert_close(dense, results[0], rtol=0, atol=0, equal_nan=True)


@each("dtype", [F64, F32, BF16])
@each("options", [{}, {"nonfinite": "keep"}, {"max_norm": 0.1}])
def test_sums_on_a_device_have_the_bits_of_those_on_the_host(torch, dtype, options):
    def update(seed):
        z = gradient(4, 6, F32, seed).view("c8")
        return {"w": gradient(30, 20, dtype, seed), "z": z, "n": np.array([seed % 5, -seed - 1])}

    totals = storages(torch, update(0), **options)
    for total in totals:
        total.add_tensors(gw.decode(gw.encode(update(99)), framework="torch"), 0.3)
        for seed, codec in enumerate(METHODS):
            total.add(gw.encode(update(seed), codec, seed=seed), 1 / (1 + seed))
    assert_all_equal(torch, [total.sum() for total in totals])
    assert_all_equal(torch, [total.mean() for total in totals])
    assert totals[2].sum()["w"].is_sparse
    with pytest.raises(gw.InputError, match="on_device"):
        totals[1].mean("senders")


def test_every_storage_widens_refuses_and_starts_again(torch):
    like = {"w": np.array([3e38, 0, -1], F32)}
    for total in storages(torch, like):
        for _ in range(3):
            total.add_tensors(like)
        with pytest.raises(gw.NonFiniteError):
            total.add_tensors({"w": torch.tensor([1, np.nan, 1])})
        total.sum()["w"].zero_()
        assert total.sum(reset=True)["w"].to_dense().tolist() == [3 * like["w"].item(0), 0, -3]
        empty = total.sum()["w"].to_dense()
        assert (total.count, empty.dtype, empty.tolist()) == (0, torch.float32, [0, 0, 0])


def test_kept_values_that_are_not_finite_reach_the_sum_and_the_mean(torch):
    like = {"w": np.array([np.inf, np.nan, 1], BF16), "z": np.array([complex(np.inf, 1)], "c8")}
    for total in storages(torch, like, nonfinite="keep"):
        total.add(gw.encode(like))
        for result in total.sum(), total.mean():
            found = [(one.values() if one.is_sparse else one).tolist() for one in result.values()]
            assert str(found) == "[[inf, nan, 1.0], [(inf+1j)]]"


def test_partial_results_hold_the_tensors_that_came(torch):
    like = {"a": np.ones(2, F32), "b": np.ones(2, F32), "n": np.ones(2, int)}
    for total in storages(torch, like, partial=True):
        assert total.sum() == {}
        total.add(gw.encode({"n": like["n"]}))
        total.add_tensors({"a": like["a"]})
        means = {name: one.to_dense().tolist() for name, one in total.mean().items()}
        assert means == {"a": [0.5, 0.5], "n": [1, 1]}
        with pytest.raises(gw.MismatchError):
            total.add(gw.encode({"c": like["a"]}))


def test_added_tensors_are_checked_and_left_as_they_were(torch):
    like = {"w": np.ones(3, F32), "z": np.full(3, 2j, "c8"), "n": np.arange(3)}
    for total in storages(torch, like):
        tensors = gw.decode(gw.encode(like), framework="torch")
        total.add_tensors(tensors, 2)
        total.add_tensors(like | {"n": np.full(3, 9)})
        assert_same(gw.decode(gw.encode(tensors)), like)
        for wrong in like | {"w": np.ones(4, F32)}, {"w": like["w"]}, list(like.values()):
            with pytest.raises(gw.MismatchError):
                total.add_tensors(wrong)
        assert total.sum()["z"].to_dense().tolist() == [6j] * 3


def test_a_sparse_sum_on_a_device_needs_no_memory_for_its_shape(torch):
    like = torch.sparse_coo_tensor([[1 << 39]], [[1.0, 2.0]], (1 << 40, 2), check_invariants=True)
    total = gw.Accumulator(like, on_device=True)
    total.add_tensors(like)
    total.add(gw.encode(like), 2)
    found = total.sum()
    assert (found.indices().tolist(), found.values().tolist()) == ([[1 << 39]], [[3, 6]])


@each(
    "options",
    [
        {"partial": True},
        {"on_device": True},
        {"nonfinite": "drop"},
        {"nonfinite": "keep", "max_norm": 1},
    ],
)
def test_options_that_cannot_serve_are_refused(options):
    with pytest.raises(gw.InputError, match=next(iter(options))):
        gw.Accumulator(normal(3), **options)


def test_a_sum_that_is_widened_midway_has_the_same_bits_in_every_storage(torch):
    totals = storages(torch, {"w": np.ones(2, F32)})
    for total in totals:
        for values in [1, 1], [1e-9, 1], [0, 3e38]:
            total.add_tensors({"w": np.array(values, F32)})
    assert [total.sum()["w"].to_dense()[0].item() for total in totals] == [1, 1, 1, 1]


def test_a_mean_counts_a_huge_weight_that_left_the_tensor_out(torch):
    a = {"a": np.full(1, 2.0**100, F32)}
    for total in storages(torch, a | {"b": a["a"]}, partial=True):
        total.add_tensors(a)
        total.add_tensors({"b": a["a"]}, 2.0**130)
        assert total.mean()["a"].to_dense().item() == 2.0**-30


def test_sums_that_began_in_inference_mode_go_on_outside_it(torch):
    like = {"w": np.ones(2, F32)}
    for total in storages(torch, like):
        with torch.inference_mode():
            total.add(gw.encode(like))
        total.add(gw.encode(like))
        assert total.sum()["w"].to_dense().tolist() == [2, 2]


def test_an_accumulator_does_not_keep_like_alive(torch):
    like = torch.ones(3)
    total, alive = gw.Accumulator(like, on_device=True), weakref.ref(like)
    del like
    assert alive() is None
    assert total.sum().tolist() == [0, 0, 0]


def test_sums_like_a_meta_tensor_are_kept_on_the_host(torch):
    like = torch.empty(3, device="meta")
    total = gw.Accumulator(like, on_device=True, nonfinite="keep")
    total.add(gw.encode(gw.Sparse([1], np.ones(1, F32), 3)))
    with pytest.raises(gw.InputError, match="cannot be read"):
        total.add_tensors(like)
    assert total.sum().tolist() == [0, 1, 0]


def test_a_sparse_sum_keeps_subnormals_while_torch_flushes_them(torch):
    like = {"w": np.full(1, 1e-40, F32)}
    total = storages(torch, like, nonfinite="keep")[2]
    total.add_tensors(like)
    torch.set_flush_denormal(True)
    try:
        found = total.sum()["w"]
    finally:
        torch.set_flush_denormal(False)
    assert found.values().tolist() == like["w"].tolist()


def test_a_float32_max_norm_does_not_round_the_weight():
    assert (
        accumulated(np.ones(1), np.full(1, 4.0), weights=[0.1], max_norm=F32.type(2)).sum() == 0.2
    )
