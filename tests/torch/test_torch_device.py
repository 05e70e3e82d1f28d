"""The path for GPU tensors, on the tests' device, against the kernels."""

import copy
import itertools
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from gloo_ranks import DEVICE, through_a_file
from interrupts import interrupted
from torch.testing import assert_close

import gradwire as gw
from gradwire.torch import DeviceEncoder

CODECS = [
    "topk(ratio=0.05)",
    "topk(k=100000)",
    "topk(k=5, chunk=64) + affine(bits=4)",
    "topk(k=9, tile=8) + sign(norm=2)",
    "topk(ratio=0.02, tile=1000)",
    "topk_int8",
    "sparseloco",
    "demo",
    {"0": "topk(k=3)", "1": "lossless", "*": "affine(bits=2)"},
]
SHAPES = [(70, 130), (4099,), (), (0,), (3, 0), (1, 7), (6, 5, 3, 3)]


@pytest.fixture(autouse=True)
def _seeded_on_the_device():
    torch.manual_seed(0)
    with torch.device(DEVICE):
        yield


@pytest.mark.parametrize("codec", CODECS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("options", [{}, {"decay": 0.95}, {"error_feedback": False}], ids=str)
def test_the_same_bytes_and_residuals_as_the_kernels(codec, dtype, options):
    host, device = gw.Encoder(codec, seed=1, **options), DeviceEncoder(codec, seed=1, **options)
    for step in range(3):
        # Whole numbers make ties and zeros.
        tensors = [torch.randn(shape, dtype=dtype) for shape in SHAPES]
        tensors = [tensor.round() if step == 0 else tensor for tensor in tensors]
        tensors[0] = tensors[0].T
        assert device.encode(tensors) == host.encode(tensors)
    assert device.residuals.keys() == host.residuals.keys()
    for key, residual in device.residuals.items():
        np.testing.assert_array_equal(torch.as_tensor(residual).cpu(), host.residuals[key])


def test_only_survivors_reach_the_host():
    encoder, sizes, to_numpy = DeviceEncoder("topk(k=10) + affine(bits=8)"), [], torch.Tensor.numpy

    def watched(tensor, **options):
        sizes.append(tensor.numel())
        return to_numpy(tensor, **options)

    with mock.patch.object(torch.Tensor, "numpy", watched):
        for tensor in torch.randn(2, 100, 100):
            encoder.encode(tensor)
    assert set(sizes) == {10}
    assert isinstance(encoder.residuals[0], torch.Tensor)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_tensors_keep_their_dtype_and_lose_nothing(dtype):
    encoder, tensors = DeviceEncoder("topk(ratio=0.1)"), torch.randn(4, 500).to(dtype)
    tensors[:, :100] = 60000
    sent = torch.stack([gw.decode(encoder.encode(one), like=one) for one in tensors])
    assert_close(sent.float().sum(0) + encoder.residuals[0], tensors.float().sum(0))


def test_a_schedule_that_leaves_topk_pays_off_the_residual():
    codecs = ["lossless", "topk(k=2)", "affine(bits=2)", "topk(k=2)", "lossless"]
    encoder, tensors = DeviceEncoder(lambda step: codecs[step]), torch.randn(5, 50)
    sent = torch.stack([gw.decode(encoder.encode(one), like=one) for one in tensors])
    assert_close(sent.sum(0), tensors.sum(0))


@pytest.mark.parametrize("nonfinite", ["raise", "keep"])
def test_a_bad_step_changes_no_residual(nonfinite):
    encoder = DeviceEncoder("topk(k=1)", nonfinite=nonfinite)
    encoder.encode({"w": torch.tensor([1.0, 2.0])})
    bad = {"w": torch.tensor([torch.inf, 2.0])}
    if nonfinite == "keep":
        assert gw.decode(encoder.encode(bad))["w"][0] == np.inf
    else:
        with pytest.raises(gw.NonFiniteError, match="'w'"):
            encoder.encode(bad)
    with pytest.raises(gw.InputError, match="reset"):
        encoder.encode({"w": torch.ones(3)})
    encoder.prepare({"w": torch.ones(2)})
    assert encoder.residuals["w"].tolist() == [1, 0]
    encoder.reset("w")
    encoder.encode({"w": torch.ones(3)})


@pytest.mark.parametrize("kind", [gw.Encoder, DeviceEncoder])
def test_a_saved_state_resumes_exactly(kind):
    first, second, tensors = kind("topk_int8"), DeviceEncoder("topk_int8"), torch.randn(3, 200)
    first.encode(tensors[0])
    second.load_state_dict(through_a_file(first.state_dict()))
    with pytest.raises(gw.InputError, match="damaged"):
        second.load_state_dict({"version": 1, "host": {}, "device": {0: torch.tensor([torch.nan])}})
    for tensor in tensors[1:]:
        assert second.encode(tensor) == first.encode(tensor)


def test_a_pickled_copy_goes_on_alike():
    encoder, x = DeviceEncoder(CODECS[0], seed=0), torch.randn(40, 40)
    encoder.encode(x)
    assert pickle.loads(pickle.dumps(encoder)).encode(x) == encoder.encode(x)
    with pytest.raises(gw.InputError, match="version"):
        encoder.load_state_dict(encoder.state_dict() | {"version": 2})


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_independent(duplicate):
    encoder, (x, y) = DeviceEncoder(CODECS[0], seed=0), torch.randn(2, 40, 40)
    encoder.encode(x)
    twin = duplicate(encoder)
    expected = [encoder.encode(one) for one in (x, y)]
    encoder.reset()
    assert [twin.encode(one) for one in (x, y)] == expected


def test_an_interrupted_step_is_whole_or_absent_or_refuses_to_go_on():
    start, (x, y) = DeviceEncoder("topk(k=3) + sign", seed=0), torch.randn(2, 20)
    start.encode(x)
    saved, reference = start.state_dict(), copy.deepcopy(start)
    expected = {1: reference.encode(y), 2: reference.encode(y)}
    outcomes = set()
    for line in itertools.count():
        encoder = copy.deepcopy(start)
        pending = encoder.prepare(y)
        if not interrupted(lambda e=encoder, p=pending: e.commit(p), line):
            break
        try:
            step = encoder.step
            assert encoder.encode(y) == expected[step]
            outcomes.add(step)
        except gw.GradwireError as error:
            assert "interrupted" in str(error)
            outcomes.add("refused")
            encoder.load_state_dict(saved)
            assert encoder.encode(y) == expected[1]
    assert {1, "refused"} <= outcomes


def test_tied_tensors_decode_alike():
    encoder = DeviceEncoder("topk(ratio=0.2) + affine(bits=2, rounding=stochastic)")
    for x in torch.randn(3, 30, 30):
        back = gw.decode(encoder.encode({"a": x, "b": x.detach()}))
        np.testing.assert_array_equal(back["a"], back["b"])
