"""What the release's command line wrote comes back as the file that it was made from."""

import numpy as np
import pytest

import gradwire as gw

from . import files
from .common import DATA, command_line, digest, read_json
from .files import ARRAYS, COMMANDS

EXPECTED = read_json("files.json")


def decoded(name, output, *options):
    command_line("decode", DATA / "files" / f"{name}.gw", "-o", output, *options)
    return output


def assert_same(found, expected):
    assert isinstance(found, type(expected))
    if isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif hasattr(expected, "dtype"):
        assert found.dtype == expected.dtype
        assert found.equal(expected)
    else:
        assert found == expected


@pytest.mark.parametrize("name", COMMANDS)
def test_the_library_opens_it(name):
    base = ARRAYS if name == "difference" else None
    assert digest(gw.load(DATA / "files" / f"{name}.gw", base=base)) == EXPECTED[name]


def test_npy(tmp_path):
    assert digest(np.load(decoded("npy", tmp_path / "out.npy"))) == digest(ARRAYS["fc.weight"])


def test_npz(tmp_path):
    with np.load(decoded("npz", tmp_path / "out.npz")) as found:
        assert digest(found) == digest(ARRAYS)


def test_a_difference(tmp_path):
    np.savez(tmp_path / "base.npz", **ARRAYS)
    with np.load(decoded("difference", tmp_path / "out.npz", "--base", tmp_path / "base.npz")) as f:
        assert digest(f) == EXPECTED["difference"]


def test_safetensors_with_its_metadata(tmp_path):
    pytest.importorskip("torch")
    safetensors = pytest.importorskip("safetensors")
    with safetensors.safe_open(decoded("safetensors", tmp_path / "out.safetensors"), "pt") as file:
        assert file.metadata() == files.TEXT
        found = [(name, file.get_tensor(name)) for name in sorted(file.keys())]
    assert_same(found, sorted(files.torch_tensors().items()))


def test_a_nested_checkpoint(tmp_path):
    torch = pytest.importorskip("torch")
    found = torch.load(decoded("nested", tmp_path / "out.pt"), weights_only=True)
    assert_same(found, files.nested())
