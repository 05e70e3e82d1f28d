"""The dtypes, patches and ties of format 2."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors

import gradwire as gw

# A code, its bits, a shape, and the dtype and shape in a message.
FORMS = [
    ("F8_E8M0", 8, [3, 5], "float8_e8m0fnu", (3, 5)),
    ("F8_E4M3FNUZ", 8, [], "float8_e4m3fnuz", ()),
    ("F8_E5M2FNUZ", 8, [256], "float8_e5m2fnuz", (256,)),
    ("F4", 4, [3, 8], "float4_e2m1fn_x2", (3, 4)),
    ("F4", 4, [3, 0], "float4_e2m1fn_x2", (3, 0)),
    ("F4", 4, [6, 3], "float4_e2m1fn", (6, 3)),
    ("F6_E2M3", 6, [4, 3], "float6_e2m3fn", (4, 3)),
    ("F6_E3M2", 6, [3, 400_004], "float6_e3m2fn", (3, 400_004)),
]


def write(path, code, shape, body):
    header = {"w": {"dtype": code, "shape": shape, "data_offsets": [0, len(body)]}}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + body)
    return Path(path).read_bytes()


@pytest.mark.parametrize("code, bits, shape, dtype, held", FORMS)
def test_every_safetensors_dtype_comes_back_byte_for_byte(cli, code, bits, shape, dtype, held):
    rng = np.random.default_rng(0)
    for options in [], ["--per-tensor", "-c", "sign"]:
        original = write("in", code, shape, rng.bytes(int(np.prod(shape)) * bits // 8))
        assert safetensors.deserialize(original)[0][1]["shape"] == shape
        cli("encode", "in", "-fo", "out.gw", *options)
        info = gw.inspect(Path("out.gw").read_bytes())
        assert (info.version, info.tensors[0].dtype, info.tensors[0].shape) == (2, dtype, held)
        assert cli("decode", "out.gw", "-o", "-").raw == original
        cli("publish", "in", "store"), cli("pull", "store", "pulled.safetensors")
        assert Path("pulled.safetensors").read_bytes() == original
    cli("compare", "in", "-c", "lossless") if np.prod(shape) else None
    cli.refuses(2, "NumPy's files have no", "decode", "out.gw", "-o", "out.npz")
    cli.refuses(2, "--format-version 2", "encode", "in", "-o", "old.gw", "--format-version", "1")


def test_packed_values_lie_from_the_low_bits_up(cli):
    for code, shape, body, values in [
        ("F4", [2, 1], b"\x92", [1.0, -0.5]),
        (
            "F6_E2M3",
            [4],
            (8 | 16 << 6 | 1 << 12 | 40 << 18).to_bytes(3, "little"),
            [1, 2, 0.125, -1],
        ),
    ]:
        write("in", code, shape, body)
        cli("encode", "in", "-fo", "out.gw")
        assert gw.load("out.gw")["w"].astype(float).ravel().tolist() == values


def test_what_cannot_be_packed_is_refused(cli):
    write("in", "F4", [3], bytes(2))
    cli.refuses(1, "does not fit", "encode", "in", "-o", "out.gw")
    for words, dtype, data in [
        ("cannot pack", "float6_e2m3fn", np.zeros(3, "u1")),
        ("cannot pack", "float4_e2m1fn_x2", np.zeros((), "u1")),
        ("bits set", "float4_e2m1fn", np.full(2, 16, "u1")),
        ("safetensors has no bits8", "bits8", np.zeros(2, "u1")),
    ]:
        gw.save("m.gw", {"w": data.view(gw.numpy_dtype(dtype))})
        cli.refuses(2, words, "decode", "m.gw", "-o", "out.safetensors")


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_torchs_narrow_dtypes_come_back(cli, torch):
    import safetensors.torch

    shared = ["float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2"]
    raw = torch.arange(256, dtype=torch.uint8).reshape(16, 16)
    tensors = {n: raw.clone().view(getattr(torch, n)) for n in [*shared, "complex32", "bits16"]}
    torch.save(tensors, "in.pt")
    cli("encode", "in.pt", "-o", "out.gw"), cli("decode", "out.gw", "-o", "back.pt")
    back = torch.load("back.pt")
    assert {n: t.dtype for n, t in back.items()} == {n: t.dtype for n, t in tensors.items()}
    assert all(torch.equal(tensor.view(torch.uint8), raw) for tensor in back.values())

    safetensors.torch.save_file({name: tensors[name] for name in shared}, "in")
    cli("encode", "in", "-fo", "out.gw")
    assert cli("decode", "out.gw", "-o", "-").raw == Path("in").read_bytes()
    cli("decode", "out.gw", "-fo", "back.pt")
    assert torch.load("back.pt")["float4_e2m1fn_x2"].shape == (16, 16)


@pytest.fixture
def changed(tensors):
    tensors["fc.weight"][3, ::7] *= 1.01
    np.savez("new.npz", **tensors)
    return tensors


ENCODE = ("encode", "new.npz", "--base", "model.npz", "-fo", "patch.gw")
DECODE = ("decode", "patch.gw", "--base", "model.npz", "-fo", "back.npz")


@pytest.mark.parametrize("each", [[], ["--per-tensor"]])
def test_format_2_is_written_only_on_request(cli, changed, same, each):
    for option, version in ([], 1), (["--format-version", 1], 1), (["--format-version", 2], 2):
        cli(*ENCODE, *option, *each)
        assert cli("inspect", "patch.gw").out.startswith(f"format {version}")
        assert "not used" not in cli(*DECODE).err
        same(np.load("back.npz"), changed)
    assert "checks of base and result" in cli("inspect", "patch.gw").out
    cli.refuses(2, "--base", "decode", "patch.gw", "-o", "none.npz")
    cli.refuses(2, "is a difference", "encode", "patch.gw", "-o", "again.gw")


def test_a_patch_can_name_the_state_that_it_follows(cli, changed, same):
    state = "step\x1b7"
    cli(*ENCODE, "--follows", state)
    assert "follows the state 'step\\x1b7'" in cli("inspect", "patch.gw").out
    assert json.loads(cli("inspect", "patch.gw", "--json").out)["follows"] == state
    cli("inspect", "patch.gw", "--hex")
    cli("verify", "patch.gw", "--base", "model.npz", "--follows", state)
    cli.refuses(2, "--follows", *DECODE)
    cli.refuses(2, "not to 'another'", *DECODE, "--follows", "another")
    for option in [], ["--salvage"]:
        cli(*DECODE, "--follows", state, *option)
        same(np.load("back.npz"), changed)
    Path("patch.gw").write_bytes(Path("patch.gw").read_bytes()[:-3])
    assert "recovered 3 whole" in cli.run(*DECODE, "--follows", state, "--salvage").err
    cli.refuses(2, "needs --base", "encode", "new.npz", "-o", "x.gw", "--follows", state)
    cli.refuses(2, "--format-version 2", *ENCODE, "--follows", state, "--format-version", 1)


def test_inspect_shows_a_tie(cli, same):
    tensors = dict.fromkeys(["first", "second"], np.arange(100.0))
    gw.save("m.gw", tensors, version=2)
    assert "tied to 'first'" in cli("inspect", "m.gw").out
    assert json.loads(cli("inspect", "m.gw", "--json").out)["tensors"][1]["tied_to"] == "first"
    cli("decode", "m.gw", "-o", "back.npz")
    same(np.load("back.npz"), tensors)
