"""A checkpoint's values come back with their types, or `encode` says which cannot."""

import zlib
from collections import Counter, OrderedDict

import numpy as np
import pytest

import gradwire as gw

torch = pytest.importorskip("torch")


def round_trip(cli, checkpoint):
    """Gives what came back, and the notes."""
    torch.save(checkpoint, "in.pt")
    notes = cli("encode", "in.pt", "-o", "m.gw", "-q").err
    notes += cli("decode", "m.gw", "-o", "back.pt", "-q").err
    return torch.load("back.pt", weights_only=True), notes


def typed(node):
    """Equal only where types, order, values and attributes all are."""
    if torch.is_tensor(node):
        held = node.dtype, node.requires_grad, node.tolist()
    elif isinstance(node, dict):
        held = [(typed(key), typed(value)) for key, value in node.items()]
    elif isinstance(node, set | list | tuple):
        held = [typed(x) for x in (sorted(node, key=repr) if isinstance(node, set) else node)]
    else:
        held = repr(node)
    return type(node), held, {k: typed(v) for k, v in getattr(node, "__dict__", {}).items()}


def having(owner, **attributes):
    vars(owner).update(attributes)
    return owner


def parameter(requires_grad=True):
    return torch.nn.Parameter(torch.ones(2), requires_grad)


def state_dict():
    return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).state_dict()


VALUES = {
    "Counter": Counter({3: 1, 7: 2, "none": 0}),
    "empty containers": [Counter(), OrderedDict(), set(), torch.Size()],
    "OrderedDict": OrderedDict(b=1, a=OrderedDict(w=torch.ones(1))),
    "state dict": state_dict(),
    "set": {1, "a", None, (2, b"x"), torch.int8},
    "Size": torch.Size([2, 3]),
    "dtype": [torch.float16, torch.bfloat16, torch.qint8, torch.float8_e5m2],
    "device": [torch.device("cpu"), torch.device("cuda", 3), torch.device("meta")],
    "layout and qscheme": [torch.strided, torch.sparse_coo, torch.per_channel_affine],
    "bytearray": [bytearray(b"\0\xff"), b"\0\xff"],
    "complex": [1 - 2j, complex(-0.0, float("inf"))],
    "beyond MessagePack": [1 << 70, -(1 << 200), "\ud800", b"\xff", float("nan"), -0.0, 0.1, True],
    "long list": list(range(5000)),
    "keys": {(0, "a"): torch.ones(1), torch.float32: 1, torch.device("cpu"): 2, 1j: 3, None: 4},
    "Parameter": [parameter(), parameter(False), torch.ones(1, requires_grad=True)],
    "Parameters and buffers": {"p": parameter(), "b": torch.ones(1), "f": parameter(False)},
    "attributes": [having(parameter(), group=("a", 1), unset=None), torch.nn.Buffer(torch.ones(1))],
}


@pytest.mark.parametrize("name", VALUES)
def test_a_value_keeps_its_type(cli, name):
    checkpoint = {"w": torch.ones(1), "value": VALUES[name]}
    back, notes = round_trip(cli, checkpoint)
    assert (typed(back), notes) == (typed(checkpoint), "")


@pytest.mark.parametrize("root", [state_dict(), parameter(), {"p": parameter()}])
def test_the_root_keeps_its_type_through_a_second_message(cli, root):
    assert typed(round_trip(cli, root)[0]) == typed(root)
    cli("encode", "m.gw", "-o", "again.gw")
    cli("decode", "again.gw", "-o", "again.pt")
    assert typed(torch.load("again.pt", weights_only=True)) == typed(root)


def test_a_sequential_schedule_resumes(cli):
    schedules = torch.optim.lr_scheduler

    def start():
        optimizer = torch.optim.SGD([parameter()], lr=1.0)
        parts = [schedules.ConstantLR(optimizer), schedules.MultiStepLR(optimizer, [1, 3], 0.5)]
        return optimizer, schedules.SequentialLR(optimizer, parts, [2])

    def rates(optimizer, schedule):
        found = []
        for _ in range(6):
            optimizer.step()
            schedule.step()
            found += schedule.get_last_lr()
        return found

    first, resumed = start(), start()
    back, _ = round_trip(cli, [parameter(), first[1].state_dict()])
    resumed[1].load_state_dict(back[1])
    assert rates(*resumed) == rates(*first)


def test_the_versions_of_thousands_of_modules_fit(cli):
    names = (f"model.layers.{n // 64}.mlp.experts.{n % 64}.up_proj" for n in range(6000))
    versions = OrderedDict((name, {"version": 1}) for name in names)
    checkpoint = having(OrderedDict(w=torch.ones(1)), _metadata=versions)
    back, notes = round_trip(cli, checkpoint)
    assert (typed(back), notes) == (typed(checkpoint), "")


@pytest.mark.parametrize(
    "value", [torch.ones(1), np.random.default_rng(0).bytes(70_000)], ids=["tensor", "long"]
)
def test_an_attribute_that_cannot_travel_is_named(cli, value):
    back, notes = round_trip(cli, {"model": having(OrderedDict(w=torch.ones(1)), extra=value)})
    assert notes == "note: the attribute 'extra' of 'model' is left out\n"
    assert typed(back) == typed({"model": OrderedDict(w=torch.ones(1))})


def test_sparse_tensors_are_named(cli):
    back, notes = round_trip(cli, [torch.eye(2).to_sparse() for _ in range(12)])
    assert notes.startswith("note: '0' is torch.sparse_coo, and comes back dense\n")
    assert notes.endswith("note: and 2 more such changes\n")
    assert typed(back) == typed([torch.eye(2)] * 12)


def test_an_outline_of_the_first_release_is_read_and_written_as_it_was(cli):
    outline = ["dict", "model", ["tensors", 1], 7, ["list", ["tensor"], ["tuple", None, b"x", 0.5]]]
    arrays = {"model/w": np.ones(2, "f"), "7/0": np.zeros(1, "f")}
    checkpoint = {"model": {"w": torch.ones(2)}, 7: [torch.zeros(1), (None, b"x", 0.5)]}
    assert typed(round_trip(cli, checkpoint)[0]) == typed(checkpoint)
    assert (cli.folder / "m.gw").read_bytes() == gw.encode(arrays, metadata={"torch": outline})


@pytest.mark.parametrize(
    "value",
    [
        ["dtype", "torch.load"],
        ["layout", "torch.float32"],
        ["device", "nowhere"],
        ["bytearray", 1 << 40],
        ["complex", "1", 2.0],
        ["Size", "a"],
        ["set", ["list"]],
        ["frozenset", 1],
        ["Counter", ["list", 1]],
        ["attributes", ["OrderedDict", ["dict"]], ["dict", "items", 1]],
        ["attributes", ["OrderedDict", ["dict"]], ["dict", "__setstate__", 1]],
        ["attributes", ["list"], ["dict", "a", 1]],
    ],
    ids=str,
)
def test_only_the_listed_types_are_built(cli, value):
    written_flat(cli, ["dict", "a", ["tensor", "Parameter"], "value", value])


@pytest.mark.parametrize(
    "outline",
    [
        ["dict", "a", ["tensor", "requires_grad"]],
        ["dict", "a", ["tensor", "Module"]],
        ["tensors", 1, 5],
        ["deflated", b"junk"],
        ["deflated", zlib.compress(b'{"a":1}')],
        ["deflated", zlib.compress(b"[" * 100_000)],
        ["deflated", zlib.compress(b" " * (5 << 20) + b'["tensors",1]')],
    ],
)
def test_a_malformed_outline_loses_no_tensor(cli, outline):
    written_flat(cli, outline)


def written_flat(cli, outline):
    gw.save("m.gw", {"a": np.arange(2)}, metadata={"torch": outline})
    assert "written flat" in cli("decode", "m.gw", "-o", "back.pt").err
    assert typed(torch.load("back.pt", weights_only=True)) == typed({"a": torch.arange(2)})
