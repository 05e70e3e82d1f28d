"""Small tensors are coded together, and each gets the bytes and the residual that it has alone."""

import copy
from collections.abc import Mapping

import numpy as np
import pytest
from samples import BF16, each

import gradwire as gw
from gradwire.write import batches

CODECS = [
    "lossless",
    "raw",
    "topk(ratio=0.01)",
    "topk(ratio=0.4)",
    "topk(k=40) + lossless",
    "affine(bits=8)",
    "affine(bits=3, block=7, symmetric=true)",
    "affine(bits=12, block=tensor)",
    "topk(ratio=0.01) + affine(bits=8)",
    "topk(ratio=0.3) + affine(bins=5, block=16)",
    {"*1": "lossless", "*2": "sign", "*3": "topk(k=3)", "*": "affine(bits=4)"},
]
DTYPES = [np.float32] * 4 + [np.float64, np.float16, BF16, np.int16, np.bool_, np.complex128]


class OneByOne(Mapping):
    """A mapping that is not a dict may be lazy, so its tensors are never held for a batch."""

    def __init__(self, tensors):
        self._tensors = tensors

    def __getitem__(self, name):
        return self._tensors[name]

    def __iter__(self):
        return iter(self._tensors)

    def __len__(self):
        return len(self._tensors)


def random_forms(rng):
    shapes = [
        tuple(int(np.exp(n)) for n in rng.uniform(-0.2, 4.5, rng.integers(3))) for _ in range(70)
    ]
    shapes[30] = (300, 300)
    return {f"w{n}": (shape, DTYPES[rng.integers(len(DTYPES))]) for n, shape in enumerate(shapes)}


def random_tensor(rng, shape, dtype):
    x, kind = rng.standard_normal(shape), rng.integers(8)
    x = [x * 0, x * 0 + 3, x * (rng.random(shape) < 0.3), x.round(), x + 50, x**3, x, x][kind]
    if np.dtype(dtype).kind == "f":
        info = np.finfo(dtype)
        scale = rng.choice([1, 1, 1, 1, info.tiny / 4, info.max / 2**9])
        x = np.clip(x, -500, 500) * float(scale)
    return np.asarray(x).astype(dtype)


def random_model(rng, forms):
    model = {name: random_tensor(rng, *form) for name, form in forms.items()}
    return model | {"tied": model["w5"], "sparse": gw.Sparse([1, 7], np.float32([2, 3]), (9,))}


@pytest.fixture
def batched(monkeypatch):
    """The names of the tensors that batches have planned."""
    names, plan = [], batches._plan

    def recording(jobs, feedback):
        plan(jobs, feedback)
        names.extend(job.context.name for job in jobs if job.plan)

    monkeypatch.setattr(batches, "_plan", recording)
    return names


@each("codec", CODECS)
@each("seed", range(3))
def test_tensors_encode_the_same_together_as_alone(codec, seed, batched):
    rng = np.random.default_rng(seed)
    model = random_model(rng, random_forms(rng))
    alone = gw.encode(OneByOne(model), codec, seed=0)
    assert not batched
    assert gw.encode(model, codec, seed=0) == alone
    assert len(batched) > 20


@each("codec", CODECS)
@each("options", [{}, {"decay": 0.5, "nonfinite": "keep"}, {"error_feedback": False}])
def test_an_encoder_keeps_the_same_state_together_as_alone(codec, options, batched):
    rng = np.random.default_rng(4)
    forms = random_forms(rng)
    together, alone = (gw.Encoder(codec, seed=0, **options) for _ in range(2))
    for step in range(8):
        model = random_model(rng, forms)
        if step == 4:
            model = dict(list(model.items())[10:50])
        if step == 5 and "nonfinite" in options:
            model["bad"] = np.float32([1, np.inf, np.nan])
        own = "lossless" if step == 6 else None
        assert together.encode(model, codec=own) == alone.encode(OneByOne(model), codec=own)
        assert repr(together.state_dict()) == repr(alone.state_dict())
    assert len(batched) > 100


@each("codec", ["topk(k=2)", "affine(bits=8)", "affine(bits=8, block=tensor)"])
def test_a_fault_in_a_batch_names_its_tensor_and_changes_nothing(codec):
    rng = np.random.default_rng(0)
    model = {name: rng.standard_normal(50, np.float32) for name in "abcd"}
    encoder = gw.Encoder(codec, seed=0)
    for _ in range(3):
        encoder.encode(model)
    before = encoder.state_dict()
    for encode in encoder.encode, lambda tensors: gw.encode(tensors, codec):
        with pytest.raises(gw.NonFiniteError, match="'c'"):
            encode(model | {"c": np.full(50, np.nan, np.float32)})
    with pytest.raises(gw.InputError, match=r"reset.*'b'"):
        encoder.encode(model | {"b": np.ones(49, np.float32)})
    assert encoder.state_dict() == before


def test_a_batch_s_memory_is_not_reused_while_a_residual_lies_in_it():
    rng = np.random.default_rng(0)
    encoder = gw.Encoder("topk(k=2)", seed=0)
    for names in "abcd", "abcd", "abef", "ab", "abef", "abef", "efcd", "abcd":
        twin, model = copy.deepcopy(encoder.residuals), {n: rng.standard_normal(50) for n in names}
        pending = encoder.prepare(model)
        assert all(np.array_equal(encoder.residuals[name], kept) for name, kept in twin.items())
        encoder.commit(pending)
        for name, sent in gw.decode(pending.data).items():
            assert np.array_equal(encoder.residuals[name], twin.get(name, 0) + model[name] - sent)


@each("dtype", [np.float32, BF16])
def test_large_residuals_are_added_alike_on_any_number_of_threads(dtype):
    rng = np.random.default_rng(0)
    encoders = [gw.Encoder("topk(k=9)", seed=0, threads=threads) for threads in (1, 3)]
    expected = np.zeros((2100, 1000), np.float32)
    for _ in range(4):
        # Which rows are dead changes, so memory that is used again must be cleared.
        x = (rng.standard_normal((2100, 1000), np.float32) * (rng.random((2100, 1)) < 0.1)).astype(
            dtype
        )
        first, second = (encoder.encode(x) for encoder in encoders)
        assert first == second and encoders[0].stats == encoders[1].stats
        expected = expected + x.astype(np.float32) - gw.decode(first).astype(np.float32)
        assert all(np.array_equal(encoder.residuals[0], expected) for encoder in encoders)


@each("codec", ["lossless", "topk(ratio=0.1) + affine(bits=8)"])
def test_torch_tensors_are_batched_too(codec, batched, torch):
    rng = np.random.default_rng(0)
    model = {f"w{n}": torch.from_numpy(rng.standard_normal((9, 20), np.float32)) for n in range(6)}
    model |= {"half": model["w0"].bfloat16(), "turned": model["w1"].bfloat16().T}
    assert gw.encode(model, codec) == gw.encode(OneByOne(model), codec)
    assert sorted(batched) == sorted(model)


def test_a_subclass_that_chooses_otherwise_is_not_batched():
    class First(type(gw.Codec.parse("topk(k=1)").selector)):
        def choose(self, entries, context):
            return entries.subset(np.array([0]))

    decoded = gw.decode(gw.encode([np.float32([1, 5]), np.float32([2, 6])], First(k=1)))
    assert [one.tolist() for one in decoded] == [[1, 0], [2, 0]]
