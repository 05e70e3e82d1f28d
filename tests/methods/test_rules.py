"""A request is served as it was meant, or is refused or warned of: rules, schedules and globs."""

import copy
import io
import operator
import pickle
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from samples import F32, F64, assert_same, each, normal

import gradwire as gw

TENSORS = {"weight": normal((20, 20)), "bias": normal(20)}
FORMS = {name: (x.shape, x.dtype) for name, x in TENSORS.items()}
RULES = {"bias": "lossless", "*": "sign"}


def by_name(name, *_, lossy="sign"):
    return "lossless" if name == "bias" else lossy


class ByName:
    def __call__(self, name, shape=None, dtype=None):
        return by_name(name)


@pytest.fixture(autouse=True)
def unexpected_warnings_fail():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.mark.parametrize(
    "rule",
    [
        by_name,
        ByName(),
        ByName().__call__,
        partial(by_name, lossy="sign"),
        partial(lambda step, name, *_: by_name(name), 0),
        lambda step, shape, dtype: by_name(step),
        lambda step: by_name,
    ],
)
def test_a_rule_is_a_rule_in_an_encoder(rule):
    given, assigned = gw.Encoder(rule), gw.Encoder(lambda step: "raw")
    assigned.codec = rule
    assert given.encode(TENSORS) == assigned.encode(TENSORS) == gw.encode(TENSORS, RULES)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda step, a="raw", b="sign": b if step else a,
        lambda step, *_: "sign" if step else "raw",
        lambda n: "sign" if n else "raw",
        partial(lambda warm, n: "sign" if n >= warm else "raw", 1),
        partial(operator.getitem, ["raw", "sign"]),
        {0: "raw", 1: "sign"}.get,
        {0: "raw", 1: "sign"}.__getitem__,
        ["raw", "sign"].__getitem__,
    ],
)
def test_a_schedule_is_a_schedule_and_only_an_encoder_takes_it(schedule):
    encoder = gw.Encoder(schedule)
    for codec in "raw", "sign":
        assert encoder.encode(TENSORS) == gw.encode(TENSORS, codec)
    with pytest.raises(gw.CodecError, match="schedule"):
        gw.encode(TENSORS, schedule)


@pytest.mark.parametrize(
    ("function", "hint"),
    [
        (lambda *args: "sign", "`name` or `step`"),
        (lambda key, shape=None, dtype=None: "sign", "`name` or `step`"),
        (lambda name: "sign", "name alone"),
        (RULES.get, "the mapping itself"),
        (defaultdict(lambda: "sign", bias="raw").__getitem__, "the mapping itself"),
    ],
)
def test_a_function_that_could_be_either_is_refused(function, hint):
    with pytest.raises(gw.CodecError, match=hint):
        gw.Encoder(function)
    encoder = gw.Encoder("raw")
    with pytest.raises(gw.CodecError, match=hint):
        encoder.codec = function
    assert encoder.codec == "raw"


def test_where_only_a_rule_will_do_its_parameters_may_have_any_names():
    expected = gw.encode(TENSORS, RULES)
    assert gw.encode(TENSORS, lambda *args: by_name(*args)) == expected
    assert gw.Encoder("raw").encode(TENSORS, codec=lambda *args: by_name(*args)) == expected


def test_a_rule_s_own_type_error_is_left_as_it_is():
    with pytest.raises(TypeError, match="len"):
        gw.encode(TENSORS, lambda name, shape, dtype: len(3))


def test_a_codec_for_one_message():
    encoder = gw.Encoder("raw")
    assert encoder.prepare(TENSORS, codec=RULES).data == gw.encode(TENSORS, RULES)
    assert encoder.encode(TENSORS, codec="lossless") == gw.encode(TENSORS)
    assert encoder.encode(TENSORS) == gw.encode(TENSORS, "raw")


def write_each(rules):
    with gw.Writer(io.BytesIO(), rules) as writer:
        for name, x in TENSORS.items():
            writer.write(name, x)


def three_steps(rules):
    encoder = gw.Encoder(rules)
    for _ in range(3):
        encoder.encode(TENSORS)
        encoder.load_state_dict(encoder.state_dict())


@pytest.mark.parametrize(
    "call",
    [
        lambda rules: gw.encode(TENSORS, rules),
        lambda rules: gw.save(io.BytesIO(), TENSORS, rules),
        lambda rules: gw.match_rules(rules, FORMS),
        write_each,
        three_steps,
    ],
)
def test_a_glob_that_no_tensor_falls_to_is_warned_of_once(call):
    for rules in {"*.bias": "raw", "*": "sign"}, {"*": "sign", "bias": "raw"}:
        with pytest.warns(UserWarning, match="bias'") as caught:
            call(rules)
        assert [(one.category, one.filename) for one in caught] == [(gw.GradwireWarning, __file__)]
    call({"bias": "raw", "w*": "sign", "*": "raw"})


def test_an_encoder_judges_globs_over_a_whole_step_and_only_once():
    encoder = gw.Encoder({"bias": "raw", "weight": "sign"})
    encoder.commit(*(encoder.prepare({name: x}) for name, x in TENSORS.items()))
    encoder.encode({"bias": TENSORS["bias"]})
    encoder.codec = {"gain": "raw", "*": "sign"}
    pending = encoder.prepare(TENSORS)
    with pytest.warns(UserWarning, match="'gain'"):
        encoder.commit(pending)


def test_a_warning_that_is_raised_leaves_no_trace(tmp_path):
    rules = {"gain": "raw", "*": "sign"}
    encoder = gw.Encoder(rules)
    for call in (
        lambda: encoder.encode(TENSORS),
        lambda: gw.save(tmp_path / "a.gw", TENSORS, rules),
    ):
        with pytest.raises(UserWarning):
            call()
    with pytest.raises(UserWarning), gw.Writer(tmp_path / "b.gw", rules) as writer:
        writer.write("bias", TENSORS["bias"])
    assert (encoder.step, encoder.residuals, list(tmp_path.iterdir())) == (0, {}, [])


def test_match_rules_gives_each_tensor_s_codec_and_group():
    sign = gw.Codec.parse("sign")
    for rules, group in ("sign", ""), (RULES, "*"), (by_name, "sign"):
        assert gw.match_rules(rules, FORMS)["weight"] == gw.Rule(sign, group)
    assert len(set(gw.match_rules({"gain": "raw", "*": "sign"}, FORMS, warn=False).values())) == 1
    with pytest.raises(gw.CodecError, match="no rule"):
        gw.match_rules({"bias": "raw"}, FORMS)


def test_a_function_that_gives_rules_keeps_their_budgets_apart():
    tensors = {"a": normal(9000), "b": normal(9000, seed=1)}
    rules = {"a*": "budget(bytes=2000)", "b*": "budget(bytes=2000)"}
    found = gw.match_rules(rules, {name: (x.shape, x.dtype) for name, x in tensors.items()})
    assert gw.encode(tensors, lambda name, *_: found[name]) == gw.encode(tensors, rules)
    assert len(gw.encode(tensors, lambda name, *_: found[name].codec)) <= 2000


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_values_and_errors_can_be_copied(clone):
    encoder = gw.Encoder("sign")
    encoder.encode(TENSORS)
    codec = gw.Codec.parse("dct + topk(k=3) + affine(bits=4) + coder(rans)")
    for value in codec, gw.Rule(codec, "*"), encoder.stats:
        assert (clone(value), hash(clone(value))) == (value, hash(value))
    for codec, tensors in ("budget(bytes=9)", TENSORS), ("sign", {"x": np.array([np.nan])}):
        with pytest.raises(gw.GradwireError) as caught:
            gw.encode(tensors, codec)
        error, twin = caught.value, clone(caught.value)
        assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))


def factor_rank(data):
    return gw.inspect(data).tensors[0].layers[0].rank


@each("side", [2048, 4096])
def test_lowrank_sends_the_factors_of_noise(side):
    x = np.random.default_rng(0).standard_normal((side, side), F32)
    data = gw.encode(x, "lowrank(rank=1)")
    assert factor_rank(data) == 1
    assert len(data) < 2 * side
    # The strongest direction of noise has a squared length of about 4 * side.
    assert np.square(gw.decode(data)).sum(dtype=F64) > 2 * side


@each(("rows", "one", "other", "sign"), [(4, 0, 2, 1), (18, 0, 13, 1), (22, 10, 12, -1)])
def test_lowrank_finds_rows_that_cancel_under_its_starting_signs(rows, one, other, sign):
    x = np.zeros((rows, 300), F32)
    x[one], x[other] = normal(300), sign * normal(300)
    for matrix in x, x.T, x.astype(F64) * 1e200:
        data = gw.encode(matrix, "lowrank(rank=1)")
        assert factor_rank(data) == 1
        np.testing.assert_allclose(gw.decode(data), matrix, atol=0.01 * matrix.max())


def test_lowrank_is_exact_where_factors_have_no_scale():
    x = (np.outer(normal(50), normal(60)) * 1e-36).astype(F32)
    assert_same(gw.decode(gw.encode(x, "lowrank(rank=1)")), x)
