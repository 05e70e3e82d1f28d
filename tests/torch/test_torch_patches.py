"""Patches of torch tensors. On the CPU, the path for an accelerator is taken by force."""

import io

import pytest
import torch
from gloo_ranks import DEVICE
from samples import each

import gradwire as gw
from gradwire.tensors import device

DTYPES = ["bfloat16", "float32", "float64", "float8_e4m3fn", "bool", "complex64", "int16"]
CARRIED = [
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2", "complex32"),
    *("bits8", "bits16", "bits1x8", "bits2x4", "bits4x2"),
]
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


@pytest.fixture
def as_on_a_device(monkeypatch):
    """Gives the bytes that have crossed to the host, by the piece."""
    crossed, to_host = [], device.DeviceElements.to_host
    monkeypatch.setattr(device, "is_accelerator", lambda place: place.type == DEVICE)
    monkeypatch.setattr(
        device.DeviceElements,
        "to_host",
        lambda self, bits: crossed.append(bits.nbytes) or to_host(self, bits),
    )
    return crossed


def pair(dtype, shape, share=0.02):
    dtype, generator = getattr(torch, dtype), torch.Generator().manual_seed(0)
    size, top = (*shape, dtype.itemsize), 2 if dtype == torch.bool else 256
    old, other = (torch.randint(top, size, dtype=torch.uint8, generator=generator) for _ in "ab")
    new = torch.where(torch.rand((*shape, 1), generator=generator) < share, other, old)
    return [x.view(dtype).squeeze(-1) for x in (old, new)]


def model(dtype):
    pairs = {"w": pair(dtype, (701, 401)), "all": pair(dtype, (5, 7), 1), "one": pair(dtype, (), 1)}
    pairs |= {"same": pair(dtype, (9,), 0), "none": pair(dtype, (0, 2))}
    return [{name: both[side] for name, both in pairs.items()} for side in (0, 1)]


def raw(tensors):
    return gw.encode(tensors, "raw")


def moved(tensors, transposed=False):
    """Through a message, since torch cannot copy every dtype."""
    own = gw.decode(raw(tensors), like={name: x.to(DEVICE) for name, x in tensors.items()})
    return own | {name: own[name].T.contiguous().T for name in ("w", "all") if transposed}


@each("dtype", DTYPES)
@each("options", [{"version": 2}, {"follows": "a"}])
@each("transposed", [False, True])
def test_a_device_makes_and_applies_the_bytes_of_the_host(dtype, options, transposed, request):
    old, new = model(dtype)
    data, checks = gw.encode(new, base=old, **options), [gw.checksum(x) for x in old.values()]
    crossed = request.getfixturevalue("as_on_a_device")
    held = moved(old, transposed)
    assert [gw.checksum(x) for x in held.values()] == checks
    assert gw.encode(moved(new), base=held, **options) == data
    assert 0 < sum(crossed) < old["w"].nbytes / 10
    crossed.clear()
    patch = gw.Patch(data, held, follows="a")
    assert "follows" not in options or sum(crossed) < old["w"].nbytes / 10
    patch.apply()
    assert raw(held) == raw(new)
    patch.revert()
    assert raw(held) == raw(old)
    for _ in range(2):
        gw.decode(data, base=held, out=held, follows="a")
        assert raw(held) == raw(new)


def test_drift_on_a_device_is_refused(as_on_a_device):
    old, new = model("bfloat16")
    data, held = gw.encode(new, base=old, follows="a"), moved(old)
    held["w"].view(torch.int16)[700, 400] ^= 1
    before = raw(held)
    with pytest.raises(gw.MismatchError, match="another base"):
        gw.decode(data, base=held, out=held, follows="a")
    assert raw(held) == before


def test_a_module_with_tied_weights_is_patched_through_its_state_dict():
    def module(seed):
        torch.manual_seed(seed)
        layers = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50))
        layers[1].weight = layers[0].weight
        return layers.to(DEVICE, torch.bfloat16)

    old, new = module(0), module(1)
    data = gw.encode(new.state_dict(), base=old.state_dict(), version=2)
    assert gw.inspect(data).tensors[1].tied_to == "0.weight"
    loss = old(torch.arange(3, device=DEVICE)).sum()
    gw.load(io.BytesIO(data), base=old.state_dict(), out=old.state_dict())
    assert raw(old.state_dict()) == raw(new.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each("forced", [False, True])
def test_inference_tensors_are_patched(forced, request):
    old, new = model("bfloat16")
    data = gw.encode(new, base=old, version=2)
    if forced:
        request.getfixturevalue("as_on_a_device")
    with torch.inference_mode():
        held = {name: x.to(DEVICE, copy=True) for name, x in old.items()}
    gw.Patch(data, held).apply()
    assert raw(held) == raw(new)


@each("dtype", CARRIED)
def test_each_dtype_that_torch_stores_comes_back(dtype):
    old, new = pair(dtype, (6, 10), 0.5)
    back = gw.decode(gw.encode(new, "budget(bits=99)"), framework="torch")
    assert back.dtype == new.dtype and back.view(torch.uint8).equal(new.view(torch.uint8))
    (change,) = gw.Patch(gw.encode(new, base=old, follows="a"), follows="a", framework="torch")
    assert (change.indices.dtype, change.values.dtype) == (torch.int64, new.dtype)


def test_a_dtype_that_torch_lacks_is_named():
    data = gw.encode(
        gw.decode(gw.encode(torch.zeros(2, dtype=torch.uint8))).view(
            gw.numpy_dtype("float6_e2m3fn")
        )
    )
    with pytest.raises(gw.InputError, match="no dtype float6_e2m3fn"):
        gw.decode(data, framework="torch")


def test_a_device_encoder_sends_a_difference_with_the_residual_that_it_kept():
    x = torch.randn(100, device=DEVICE)
    base, encoder = torch.ones_like(x), gw.torch.DeviceEncoder("topk(k=10)")
    first = gw.decode(encoder.encode(x), like=x)
    second = gw.decode(encoder.encode(x, base=base), base=base, like=x)
    assert (second != base).sum() == 10
    owed = torch.as_tensor(encoder.residuals[0], device=DEVICE)
    assert torch.allclose(owed, 2 * x - first - second, atol=1e-6)
