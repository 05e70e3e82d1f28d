"""Nested structures through every way of writing and reading."""

import copy
import dataclasses
import io
import pickle
import subprocess
import sys
import warnings
from collections import Counter, OrderedDict, UserDict, defaultdict, namedtuple
from types import MappingProxyType

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from structures import having, typed

import gradwire as gw

Moments = namedtuple("Moments", "count mean")
Nothing = namedtuple("Nothing", "")


@dataclasses.dataclass(frozen=True)
class State:
    weights: dict
    moments: tuple
    step: int


def array(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape or (32, 32), "f4")


def checkpoint(seed=0, step=7):
    state = {n: {"mean": array(seed + n), "count": np.array(seed)} for n in (0, 3)}
    groups = [{"lr": 0.1, "betas": (0.9, 0.99), "fused": None, "params": [0, 3]}]
    return {"model": {"w": array(seed + 9)}, "state": state, "groups": groups, "step": step}


def foreign(seed=0, step=7):
    weights = defaultdict(list, w=array(seed), more=UserDict(b=array(seed + 1)))
    return State(weights, (Moments(np.int32(seed), {"w": array(seed + 2)}), Nothing()), step)


def streamed(data):
    decoder, tensors = gw.Decoder(), {}
    for at in range(0, len(data), 11):
        assert decoder.tree is None
        tensors |= pickle.loads(pickle.dumps(decoder)).feed(data[at : at + 11])
        decoder.feed(data[at : at + 11])
    return gw.unflatten(tensors, decoder.tree)


ANY_TEXT = st.text(st.characters(), max_size=3) | st.sampled_from(["a", "a/b", "b", "0", "1", ""])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | ANY_TEXT
KEYS = st.recursive(
    SCALARS | st.binary(max_size=2) | st.integers(0, 1),
    lambda keys: st.tuples(keys, keys) | st.frozensets(keys, max_size=2),
    max_leaves=3,
)
DTYPES = st.sampled_from(["f4", "f2", "i8", "?", "c8"])
LEAVES = st.one_of(
    SCALARS | st.floats() | st.integers(min_value=1 << 62) | st.complex_numbers(),
    st.binary().flatmap(lambda data: st.sampled_from([data, bytearray(data), io.BytesIO(data)])),
    st.sets(KEYS, max_size=3),
    arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, max_dims=2, min_side=0)),
    arrays.arrays(DTYPES, ()).map(lambda one: one[()]),
)
STRUCTURES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.dictionaries(KEYS, inner, max_size=4),
        st.dictionaries(KEYS, inner, max_size=4).map(OrderedDict),
        st.dictionaries(KEYS, st.integers(), max_size=2).map(Counter),
    ),
    max_leaves=12,
)


@settings(max_examples=300)
@given(STRUCTURES)
def test_any_structure_comes_back(inner):
    structure = [inner, None]
    data = gw.encode(structure)
    gw.verify(data)
    assert gw.inspect(data).version == 1
    for back in gw.decode(data), gw.decode(data, like=structure), gw.load(io.BytesIO(data)):
        assert typed(back) == typed(structure)
    tensors, tree = gw.flatten(inner)
    assert typed(gw.decode(gw.encode(tensors, tree=tree))) == typed(inner)
    assert typed(gw.unflatten(tensors, tree)) == typed(inner)


def test_every_reader_gives_the_structure_or_its_paths(tmp_path):
    data, paths = gw.encode(checkpoint()), list(gw.flatten(checkpoint())[0])
    assert paths == ["model/w", "state/0/mean", "state/0/count", "state/3/mean", "state/3/count"]
    assert gw.save(tmp_path / "m.gw", checkpoint()) == len(data)
    salvaged = gw.salvage(data + b"junk")
    for back in (
        gw.load(tmp_path / "m.gw"),
        streamed(data),
        gw.unflatten(salvaged.intact, salvaged.tree),
    ):
        assert typed(back) == typed(checkpoint())
    assert gw.salvage(data[:-100]).tree is None
    flat = gw.decode(data, flat=True)
    for found in flat, gw.decode(data, like=flat), gw.load(tmp_path / "m.gw", flat=True):
        assert list(found) == paths
    assert list(gw.load(tmp_path / "m.gw", names=paths)) == paths
    reader = gw.Reader(io.BytesIO(data))
    assert [next(reader)[0], *reader.read()] == paths
    assert sum(field.size for field in gw.annotate(data)) == len(data)


@pytest.mark.parametrize("kind", [OrderedDict, UserDict, MappingProxyType])
def test_flat_input_has_no_tree(kind):
    tensors = {"a": array(0), "b": np.float32(1)}
    assert gw.encode(kind(tensors)) == gw.encode(tensors)
    assert not gw.inspect(gw.encode(tensors)).nested
    assert gw.encode(Moments(*tensors.values())) == gw.encode(list(tensors.values()))
    assert type(gw.decode(gw.encode(tuple(tensors.values())))) is list


def test_paths_that_read_alike_are_spelled_out_in_any_order():
    first = {1: array(0), "1": array(1), "a/b": array(2), "a": {"b": array(3)}, "c": array(4)}
    assert list(gw.flatten(first)[0]) == ["1", "'1'", "'a/b'", "'a'/'b'", "c"]
    turned = {key: copy.deepcopy(first[key]) for key in reversed(first)}
    turned[1][:] = turned["1"][:] = 0
    gw.decode(gw.encode(first), out=turned)
    assert (turned[1] == array(0)).all()
    assert (turned["1"] == array(1)).all()


def test_rules_and_budgets_go_by_path():
    data = gw.encode(checkpoint(), {"state/*/mean": "budget(bits=4)", "*": "lossless"})
    back = gw.decode(data)
    assert (back["model"]["w"] == checkpoint()["model"]["w"]).all()
    assert 0 < np.abs(back["state"][3]["mean"] - checkpoint()["state"][3]["mean"]).mean() < 0.2
    assert 970 <= len(gw.encode(checkpoint(), "budget(bytes=1000)")) <= 1000
    with pytest.raises(gw.BudgetError):
        gw.check_codec("budget(bytes=1000)", [array(0), b"x" * 1000])


def test_like_restores_classes_and_takes_the_messages_values():
    data, like = gw.encode(foreign(1, step=8)), foreign()
    assert typed(gw.decode(data)["moments"]) == typed(
        ({"count": np.int32(1), "mean": {"w": array(3)}}, {})
    )
    for back in gw.decode(data, like=like), gw.load(io.BytesIO(data), like=like):
        assert typed(back) == typed(foreign(1, step=8))
        assert back.weights.default_factory is list
    assert typed(like) == typed(foreign())


@pytest.mark.parametrize(
    ("sent", "like"),
    [
        ({"a": {"b": array(0)}}, {"a": {"c": array(0)}}),
        ({"a": {"b": array(0)}}, {"a/b": array(0), "n": 1}),
        ({"a": {0: array(0)}}, {"a": [array(0)]}),
        ({"a": [array(0)]}, {"a": [array(0, 3)]}),
        ([{"count": 1, "mean": array(0), "more": 2}], [Moments(1, array(0))]),
        ({"a/b": array(0)}, {"a": {"b": array(0)}, "step": 1}),
    ],
)
def test_another_structure_is_a_mismatch(sent, like):
    before = typed(like)
    for options in {"like": like}, {"out": like}:
        with pytest.raises(gw.MismatchError):
            gw.decode(gw.encode(sent, "sign"), **options)
    assert typed(like) == before


def test_a_message_of_paths_fills_a_structure_of_tensors():
    like = {"a": (array(0), None), 1: {"b": array(1)}}
    back = gw.decode(gw.encode({"1/b": array(2), "a/0": array(3)}), like=like)
    assert typed(back) == typed({"a": (array(3), None), 1: {"b": array(2)}})


def test_out_is_filled_and_copied_only_where_a_value_differs():
    out = checkpoint()
    assert gw.decode(gw.encode(checkpoint(1)), out=out) is out
    assert typed(out) == typed(checkpoint(1))
    back = gw.load(io.BytesIO(gw.encode(checkpoint(2, step=8))), out=out)
    assert typed(back) == typed(checkpoint(2, step=8))
    assert typed(out) == typed(checkpoint(2))
    assert back["state"] is out["state"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_nested_base(version):
    held, data = checkpoint(), gw.encode(checkpoint(1), base=checkpoint(), version=version)
    assert typed(gw.decode(data, base=held)) == typed(checkpoint(1))
    with pytest.raises(gw.MismatchError):
        gw.decode(data, base=checkpoint(2))
    patch = gw.Patch(data, held)
    patch.apply()
    assert typed(held) == typed(checkpoint(1))
    patch.revert()
    assert gw.decode(data, base=held, out=held) is held
    assert typed(held) == typed(checkpoint(1))


def test_an_encoder_keeps_residuals_by_path():
    nested, flat = (gw.Encoder("topk(ratio=0.1)", seed=0) for _ in range(2))
    for seed in range(3):
        sent = gw.decode(nested.encode(checkpoint(seed)), flat=True)
        assert typed(sent) == typed(gw.decode(flat.encode(gw.flatten(checkpoint(seed))[0])))
    assert list(nested.residuals) == ["model/w", "state/0/mean", "state/3/mean"]


def test_an_accumulator_gives_the_structure_of_like():
    total = gw.Accumulator(foreign())
    total.add(gw.encode(foreign(1)))
    total.add_tensors(foreign(2), 3)
    with pytest.raises(gw.MismatchError, match="another value than like at \"'step'\""):
        total.add(gw.encode(foreign(3, step=8)))
    for mean in total.mean(), pickle.loads(pickle.dumps(total)).mean():
        assert (type(mean), mean.step, type(mean.moments[1])) == (State, 7, Nothing)
        assert mean.moments[0].count == 2
        np.testing.assert_allclose(mean.weights["w"], (array(1) + 3 * array(2)) / 4, atol=1e-6)
    assert len(pickle.dumps(gw.Accumulator([[array(0, 1 << 16)]]))) < 2.1 * 4 * (1 << 16)


def test_an_accumulator_with_a_base_or_with_missing_tensors():
    total = gw.Accumulator(checkpoint(), base=checkpoint())
    total.add(gw.encode(checkpoint(1), base=checkpoint()))
    np.testing.assert_allclose(total.mean()["model"]["w"], array(10), atol=1e-6)
    some = gw.Accumulator({"a": [array(0), array(0)]}, partial=True)
    some.add(gw.encode({"a": [None, array(1)]}))
    assert typed(some.sum()) == typed({"a": [None, array(1)]})


def test_a_tree_must_fit_its_tensors(tmp_path):
    tensors, tree = gw.flatten(checkpoint())
    with gw.Writer(tmp_path / "m.gw", tree=tree) as writer:
        for name, tensor in tensors.items():
            writer.write(name, tensor)
    assert (tmp_path / "m.gw").read_bytes() == gw.encode(checkpoint())
    turned, fewer = dict(reversed(tensors.items())), dict(list(tensors.items())[:-1])
    more = tensors | {"x": array(0)}
    assert typed(gw.unflatten(turned, tree)) == typed(checkpoint())
    for bad in turned, fewer, more:
        with pytest.raises(gw.InputError, match="of the tree"):
            gw.save(tmp_path / "m.gw", bad, tree=tree)
    for bad in fewer, more:
        with pytest.raises(gw.MismatchError):
            gw.unflatten(bad, tree)
    assert (tmp_path / "m.gw").read_bytes() == gw.encode(checkpoint())


def test_what_cannot_travel_is_named():
    itself = []
    itself.append(itself)
    for bad, words in (
        ({"a": [object()]}, "not object .*'a/0'"),
        ({"a": {range(2): 1}}, "not range"),
        ({"a": {"b": np.array(["text"])}}, "a/b"),
        (itself, "holds itself"),
        (None, "not NoneType"),
        (MappingProxyType({"a": {"b": array(0)}}), "flatten"),
    ):
        with pytest.raises(gw.InputError, match=words):
            gw.encode(bad)
    with pytest.warns(gw.GradwireWarning, match="attribute 'hook' of 'a' is left out"):
        data = gw.encode({"a": having(OrderedDict(), hook=print, kept=1)})
    assert vars(gw.decode(data)["a"]) == {"kept": 1}


def test_the_deepest_structure_that_is_taken_can_be_read():
    structure = array(0)
    for _ in range(32):
        structure = having(OrderedDict(a=structure), mark=1)
    assert typed(gw.decode(gw.encode(structure))) == typed(structure)


def test_a_large_value_spans_records():
    structure = {"blob": bytes(range(256)) * 10_000, "w": [array(0)]}
    limits = gw.Limits(max_record_bytes=(1 << 20) + 4)
    assert typed(gw.decode(gw.encode(structure), limits=limits)) == typed(structure)


def test_an_optimizer_state_of_thousands_of_tensors(torch):
    def make():
        return torch.optim.AdamW([torch.nn.Parameter(torch.ones(2)) for _ in range(3000)])

    old, new = make(), make()
    # Every other parameter has no state, so that the keys are not their positions.
    for parameter in old.param_groups[0]["params"][1::2]:
        parameter.grad = torch.rand(2)
    old.step()
    with warnings.catch_warnings(action="error"):
        back = gw.decode(gw.encode(old.state_dict()), framework="torch")
    new.load_state_dict(back)
    assert typed(back) == typed(new.state_dict()) == typed(old.state_dict())


@pytest.mark.parametrize("extra", [None, {"scale": 2, "seen": [1.5]}, b"\0\xff", io.BytesIO(b"ab")])
def test_a_modules_extra_state(torch, extra):
    class Layer(torch.nn.Linear):
        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    old, new = (having(Layer(2, 2), extra=one) for one in (extra, "unset"))
    back = gw.decode(gw.encode(old.state_dict()), framework="torch")
    new.load_state_dict(back)
    assert typed(back) == typed(new.state_dict()) == typed(old.state_dict())


def test_torch_tensors_keep_their_ties_and_classes_unless_like_is_given(torch):
    weight = torch.nn.Parameter(torch.randn(64, 64))
    structure = {"in": {"w": weight}, "out": {"w": weight}}
    for codec in "lossless", "budget(bits=1)", "randk(ratio=0.5)":
        back = gw.decode(gw.encode(structure, codec), framework="torch")
        assert back["in"]["w"].data_ptr() == back["out"]["w"].data_ptr()
        assert type(back["out"]["w"]) is torch.nn.Parameter
    apart = gw.decode(gw.encode(structure, {"in/*": "sign", "*": "raw"}), framework="torch")
    assert apart["out"]["w"].equal(weight)
    assert not apart["in"]["w"].equal(weight)
    assert len(gw.encode(structure, version=2)) < 0.55 * len(gw.encode(structure))
    plain = gw.decode(gw.encode(structure), like=structure)["in"]["w"]
    assert (type(plain), plain.requires_grad) == (torch.Tensor, False)
    assert type(gw.decode(gw.encode(structure))["in"]["w"]) is np.ndarray
    tensors, tree = gw.flatten(structure)
    given = {name: one.detach() for name, one in tensors.items()}
    gw.unflatten(given, tree)
    assert not any(one.requires_grad for one in given.values())


def test_a_meta_model_is_a_like(torch):
    structure = {"layer": {"w": torch.ones(2)}}
    like = {"layer": {"w": torch.empty(2, device="meta")}}
    assert typed(gw.decode(gw.encode(structure), like=like)) == typed(structure)
    with pytest.raises(gw.InputError, match="layer/w"):
        gw.encode(like)


@pytest.mark.filterwarnings("ignore:torch.quantize_per")
def test_a_quantized_tensor_is_exact_and_is_never_written_or_added(torch):
    weight = torch.quantize_per_tensor(torch.randn(8, 8), 0.1, 3, torch.quint8)
    for structure in weight, {"w": weight}:
        data = gw.encode(structure, "sign")
        assert typed(gw.decode(data)) == typed(gw.decode(data, like=structure)) == typed(structure)
        with pytest.raises(gw.InputError, match="quantized tensor cannot be written"):
            gw.decode(data, out=structure)
        with pytest.raises(gw.InputError, match="quantized tensor cannot be written"):
            gw.Patch(data, structure)
        with pytest.raises(gw.InputError, match="quantized tensor cannot be added"):
            gw.Accumulator(structure)


@pytest.mark.filterwarnings("ignore:torch.quantize_per")
@pytest.mark.parametrize(
    ("around", "name"),
    [
        (lambda w, quantized: {"layers": [{"w": w}], 3: None}, "layers/0/w"),
        (lambda w, quantized: UserDict({3: w}), "3"),
        (lambda w, quantized: UserDict({"layers": [w]}), "layers/0"),
        (lambda w, quantized: [w, quantized], "0"),
    ],
)
def test_a_device_encoder_takes_a_structure(torch, around, name):
    from gradwire.torch import DeviceEncoder

    quantized = torch.quantize_per_tensor(torch.ones(4), 0.5, 0, torch.qint8)
    structure = around(torch.randn(32, 32), quantized)
    assert gw.is_nested(structure) and not gw.is_nested(gw.flatten(structure)[0])
    encoders = [kind("topk(ratio=0.1)", seed=0) for kind in (DeviceEncoder, gw.Encoder)]
    for _ in range(2):
        assert encoders[0].encode(structure) == encoders[1].encode(structure)
    assert torch.is_tensor(encoders[0].residuals[name])


def test_a_message_does_not_import_torch(torch):
    program = """if True:
        import sys, gradwire as gw
        data = sys.stdin.buffer.read()
        gw.verify(data)
        assert list(gw.decode(data, flat=True)) == ["w"]
        try:
            gw.decode(data)
        except gw.UnsupportedError as error:
            print(error.argument, "torch" in sys.modules)
    """
    data = gw.encode({"w": torch.ones(1), "dtype": torch.float16})
    ran = subprocess.run([sys.executable, "-c", program], input=data, capture_output=True)
    assert ran.stdout.split() == [b"framework", b"False"], ran.stderr


@pytest.mark.filterwarnings("ignore:torch.quantize_per")
def test_a_publisher_refuses_what_needs_a_tree(torch, tmp_path):
    from gradwire.sync import Publisher, latest

    for value in (
        {"w": array(0)},
        [array(0)],
        torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8),
    ):
        with pytest.raises(gw.InputError, match=r"expected an array|cannot be read"):
            Publisher(tmp_path).publish({"a": value})
    assert latest(tmp_path) is None


def test_a_tensor_that_has_no_values_yet_is_named(torch):
    with pytest.raises(gw.InputError, match="layer/w"):
        gw.encode({"layer": {"w": torch.nn.UninitializedParameter()}})
