"""`Encoder`: error feedback, schedules, two-phase steps and saved state."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from samples import BF16, F16, F32, F64, LOSSY, METHODS, assert_same, each, gradient, normal

import gradwire as gw

TOPK = "topk(ratio=0.1) + affine(bits=4)"


def dense(x):
    return (x.to_dense() if isinstance(x, gw.Sparse) else x).astype(F64)


def some_entries(step):
    places = np.random.default_rng(step).choice(200, 40, replace=False)
    return gw.Sparse(places, normal(40, seed=step), (10, 20))


@each("codec", METHODS)
def test_what_was_decoded_plus_the_residual_is_what_went_in(codec):
    encoder, owed = gw.Encoder(codec, seed=0), {}
    for step in range(6):
        tensors = {dtype.name: gradient(18, 20, dtype, step) for dtype in (F64, F32, F16, BF16)}
        tensors |= {"scalar": normal((), seed=step), "empty": normal((0, 3))}
        tensors["sparse"] = some_entries(step)
        tensors["either"] = some_entries(step) if step % 3 != 1 else normal((10, 20))
        back = gw.decode(encoder.encode(tensors))
        for name, x in tensors.items():
            owed[name] = owed.get(name, 0) + dense(x) - dense(back[name])
    residuals = encoder.residuals
    for name, expected in owed.items():
        found = dense(residuals[name]) if name in residuals else np.zeros_like(expected)
        np.testing.assert_allclose(found, expected, atol=1e-12 if name == "float64" else 2e-5)


@each("codec", LOSSY)
def test_the_residual_stays_bounded_over_a_thousand_steps(codec):
    """The input has a constant part, so whatever is never sent would pile up."""
    inputs = normal((1000, 12, 12)) + normal((12, 12), seed=1)
    encoder, norms = gw.Encoder(codec.replace("bytes=600", "bytes=120"), seed=0), []
    for step, x in enumerate(inputs):
        encoder.encode(x)
        if step % 10 == 0:
            norms.append(np.linalg.norm(encoder.residuals[0]) / np.linalg.norm(x))
    assert max(norms) < 60
    assert np.mean(norms[-25:]) < 1.5 * np.mean(norms[25:50])


def test_decay_shrinks_what_is_owed():
    encoder, owed = gw.Encoder(TOPK, decay=0.5), np.zeros(100, F32)
    for step in range(4):
        x = F32.type(0.5) * owed + normal(100, seed=step)
        data = encoder.encode(normal(100, seed=step))
        assert data == gw.encode(x, TOPK)
        owed = x - gw.decode(data)
        assert_same(encoder.residuals[0], owed)


def test_without_feedback_a_method_stays_unbiased_and_nothing_is_kept():
    encoder = gw.Encoder("randk(k=5)", error_feedback=False, seed=0)
    steps = [gw.decode(encoder.encode(np.ones(20, F32))) for _ in range(3)]
    assert all(sorted(set(back)) == [0, 4] for back in steps)
    assert len({back.tobytes() for back in steps}) == 3
    assert encoder.residuals == {}


def test_residuals_are_float32_or_wider_and_are_copies():
    encoder = gw.Encoder(TOPK)
    encoder.encode({"h": normal(50, F16), "d": normal(50, F64), "i": np.arange(3)})
    assert {name: x.dtype for name, x in encoder.residuals.items()} == {"h": F32, "d": F64}
    encoder.residuals["h"][:] = 0
    assert encoder.residuals["h"].any()


def test_a_residual_waits_while_its_tensor_is_absent():
    encoder = gw.Encoder(TOPK)
    encoder.encode({"a": normal(50), "b": normal(50)})
    kept = encoder.residuals["b"]
    for _ in range(3):
        encoder.encode({"a": normal(50)})
    assert_same(encoder.residuals["b"], kept)


def test_reset_lets_a_name_start_afresh():
    encoder = gw.Encoder(TOPK)
    encoder.encode({"ab": normal(50), "b": normal(50)})
    encoder.reset("ab")
    assert list(encoder.residuals) == ["b"]
    assert encoder.encode({"ab": normal(9)}) == gw.encode({"ab": normal(9)}, TOPK)
    encoder.reset()
    assert encoder.residuals == {}


def test_a_schedule_gives_a_warm_up_and_a_shrinking_k():
    encoder = gw.Encoder(lambda step: "raw" if step < 2 else f"topk(k={40 >> step})")
    sent = [np.count_nonzero(gw.decode(encoder.encode(normal(100, seed=n)))) for n in range(5)]
    assert sent == [100, 100, 10, 5, 2]


def test_an_exact_step_pays_off_the_residual():
    encoder = gw.Encoder(lambda step: "lossless" if step == 1 else TOPK)
    encoder.encode(normal(100))
    owed = encoder.residuals[0]
    assert_same(gw.decode(encoder.encode(normal(100, seed=1))), owed + normal(100, seed=1))
    assert not encoder.residuals[0].any()


def test_a_function_of_three_arguments_is_a_rule_and_no_schedule():
    def rule(name, shape, dtype):
        return TOPK if len(shape) > 1 else "lossless"

    for codec in rule, lambda step: rule:
        encoder = gw.Encoder(codec)
        encoder.encode({"w": normal((9, 9)), "b": normal(9)})
        assert list(encoder.residuals) == ["w"]


@each("codec", [TOPK, "sign", "lossless"])
def test_stats_count_the_last_step_and_all(codec):
    encoder, sizes, errors, inputs = gw.Encoder(codec, error_feedback=False), [], [], []
    for step in range(3):
        x = normal(1000, seed=step)
        data = encoder.encode({"x": x, "count": np.arange(10)})
        sizes.append(len(data))
        errors.append(np.sum((gw.decode(data)["x"] - x) ** 2))
        inputs.append(np.sum(x**2))
    last, total = encoder.stats.last, encoder.stats.total
    assert (last.messages, last.bytes_in, last.bytes_out) == (1, 4080, sizes[-1])
    assert (total.messages, total.ratio) == (3, 3 * 4080 / sum(sizes))
    assert last.error == pytest.approx(errors[-1] / inputs[-1], rel=1e-5)
    assert total.error == pytest.approx(sum(errors) / sum(inputs), rel=1e-5)


def test_a_prepared_message_changes_nothing_until_it_is_committed():
    codec = "randk(ratio=0.3) + natural"
    encoder, twin = gw.Encoder(codec, seed=0), gw.Encoder(codec, seed=0)
    for step in range(4):
        before = encoder.state_dict()
        pending = encoder.prepare(normal(60, seed=step))
        encoder.prepare(normal(60, seed=99))
        assert encoder.state_dict() == before
        encoder.commit(pending)
        assert pending.data == twin.encode(normal(60, seed=step))
        assert encoder.state_dict() == twin.state_dict()


def test_several_messages_make_one_step():
    split, whole = gw.Encoder(TOPK, seed=0), gw.Encoder(TOPK, seed=0)
    for step in range(3):
        a, b = {"a": normal(60, seed=step)}, {"b": normal(60, seed=step + 10)}
        split.commit(split.prepare(a), split.prepare(b))
        whole.encode(a | b)
    assert (split.step, split.stats.last.messages) == (3, 2)
    assert_same(split.residuals, whole.residuals)


def test_one_nonfinite_message_holds_back_the_whole_step():
    encoder = gw.Encoder(TOPK, nonfinite="keep")
    good, bad = encoder.prepare({"a": normal(60)}), encoder.prepare({"b": np.array([np.nan])})
    assert (good.finite, bad.finite) == (True, False)
    encoder.commit(good, bad)
    assert (encoder.step, encoder.residuals) == (1, {})


def test_commit_refuses_stale_foreign_and_overlapping_messages():
    encoder = gw.Encoder(TOPK)
    stale = encoder.prepare(normal(60))
    encoder.commit(stale)
    state, fresh = encoder.state_dict(), encoder.prepare(normal(60))
    for wrong in [stale], [gw.Encoder(TOPK).prepare(normal(60))], [fresh, fresh], [fresh.data]:
        with pytest.raises(gw.InputError):
            encoder.commit(*wrong)
    assert encoder.state_dict() == state


def test_a_copied_or_pickled_encoder_goes_on_alike():
    encoder = gw.Encoder("randk(ratio=0.3)")
    for _ in range(2):
        encoder.encode({"x": normal(60), "h": normal(60, BF16)})
    twins = [copy.deepcopy(encoder), pickle.loads(pickle.dumps(encoder))]
    for _ in range(2):
        expected = encoder.encode({"x": normal(60), "h": normal(60, BF16)})
        assert all(t.encode({"x": normal(60), "h": normal(60, BF16)}) == expected for t in twins)
    assert all(twin.state_dict() == encoder.state_dict() for twin in twins)


def test_names_that_are_subclasses_of_str_are_saved_as_text(torch, tmp_path):
    plain, other = gw.Encoder("randk(k=3)", seed=0), gw.Encoder("randk(k=3)", seed=0)
    assert other.encode({np.str_("w"): normal(60)}) == plain.encode({"w": normal(60)})
    torch.save(other.state_dict(), tmp_path / "state.pt")
    assert torch.load(tmp_path / "state.pt", weights_only=True) == plain.state_dict()


def frozen_state():
    """Written by the first release. It must load for ever, so it is never regenerated."""

    def restore(item):
        return bytes.fromhex(item["hex"]) if list(item) == ["hex"] else item

    text = (Path(__file__).parent / "data" / "encoder_state_v1.json").read_text()
    return json.loads(text, object_hook=restore)


def test_a_version_1_state_always_loads():
    encoder = gw.Encoder("topk(k=1)")
    encoder.load_state_dict(frozen_state())
    assert (encoder.step, encoder.stats.total.messages) == (2, 2)
    residuals = encoder.residuals
    assert_same(residuals["dense"], np.array([[2, 0], [0, -1]], F32))
    assert_same(residuals["double"], np.array([0.2, 0, 0], F64))
    assert_same(residuals["sparse"].indices, np.array([2**33]))
    assert_same(residuals["sparse"].values, np.array([0.5], F32))
    back = gw.decode(encoder.encode({"dense": np.zeros((2, 2), BF16)}))
    assert_same(back["dense"], np.array([[2, 0], [0, 0]], BF16))


def test_a_damaged_or_newer_state_is_refused_and_changes_nothing():
    good = frozen_state()
    values = good["residuals"]["dense"]["values"]
    encoder = gw.Encoder(TOPK)
    encoder.encode(normal(60))
    before = encoder.state_dict()
    for bad in (
        None,
        good | {"version": 2},
        good | {"step": -1},
        {key: item for key, item in good.items() if key != "seed"},
        good | {"residuals": {"w": {"dtype": "float32", "values": values[:-1]}}},
        good | {"residuals": {"w": {"dtype": "float64", "values": values}}},
        good | {"residuals": {"w": {"dtype": "float64", "values": gw.encode(np.array([np.nan]))}}},
    ):
        with pytest.raises(gw.InputError):
            encoder.load_state_dict(bad)
    assert encoder.state_dict() == before


@each("option", [{"decay": 1.1}, {"decay": np.nan}, {"nonfinite": "drop"}, {"seed": 0.5}])
def test_bad_options_are_refused_at_once(option):
    with pytest.raises(gw.InputError):
        gw.Encoder(TOPK, **option)


@each("codec", ["affine(bits=1, rounding=stochastic)", "sign(norm=2)", "qsgd(levels=1)"])
@each("dtype", [F32, F64])
def test_residuals_saturate_at_the_top_of_the_range(codec, dtype):
    encoder, top = gw.Encoder(codec, seed=0), float(np.finfo(dtype).max)
    for step in range(8):
        values = (np.random.default_rng(step).uniform(-1, 1, 50) * top).astype(dtype)
        encoder.encode([values, gw.Sparse(np.arange(50), values, (99,))])
        assert all(np.isfinite(dense(x)).all() for x in encoder.residuals.values())
    gw.Encoder(codec).load_state_dict(encoder.state_dict())


@each("feedback", [True, False])
@each("codec", ["budget(bits=2)", "budget(bits=0.2)", "lowrank(rank=3)", "sign", TOPK])
def test_stats_give_the_true_error_and_leave_the_input_alone(codec, feedback):
    x = gradient(300, 200)
    x.flags.writeable = False
    encoder = gw.Encoder(codec, error_feedback=feedback)
    lost = x.astype(F64) - gw.decode(encoder.encode(x))
    assert encoder.stats.last.squared_error == pytest.approx(np.square(lost).sum(), rel=1e-4)
    assert_same(x, gradient(300, 200))
    if feedback:
        np.testing.assert_allclose(encoder.residuals[0], lost, atol=1e-6 * np.abs(x).max())


def test_reset_takes_one_number_and_refuses_what_is_no_name():
    encoder = gw.Encoder(TOPK)
    encoder.encode([normal(50), normal(50)])
    encoder.reset(0)
    with pytest.raises(gw.InputError, match="names"):
        encoder.reset(1.5)
    assert list(encoder.residuals) == [1]
