import io
import sys
from typing import NamedTuple

import numpy as np
import pytest

from gradwire.cli import main


class Ran(NamedTuple):
    code: int
    raw: bytes
    err: str

    @property
    def out(self):
        return self.raw.decode()


class Shell:
    """Runs commands in this process, in a folder of their own."""

    def __init__(self, folder, capture, monkeypatch):
        self.folder, self._capture, self._monkeypatch = folder, capture, monkeypatch

    def run(self, *arguments, stdin=b""):
        self._monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        code = main([str(argument) for argument in arguments])
        out, err = self._capture.readouterr()
        return Ran(code, out, err.decode())

    def __call__(self, *arguments, stdin=b""):
        ran = self.run(*arguments, stdin=stdin)
        assert ran.code == 0, ran.err
        return ran

    def refuses(self, code, words, *arguments):
        """With one line, and with no file made or changed."""
        before = self._files()
        ran = self.run(*arguments)
        assert (ran.code, ran.raw, ran.err.count("\n")) == (code, b"", 1), ran.err
        assert ran.err.startswith("gradwire: ")
        assert words in ran.err
        assert self._files() == before

    def _files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}


@pytest.fixture
def cli(tmp_path, capsysbinary, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Shell(tmp_path, capsysbinary, monkeypatch)


@pytest.fixture
def tensors(cli):
    """They are in model.npz too."""
    rng = np.random.default_rng(0)
    found = {
        "fc.weight": rng.standard_normal((64, 96)).astype(np.float32),
        "fc.bias": rng.standard_normal(3).astype(np.float32),
        "steps": np.array(2**53 + 1),
    }
    np.savez("model.npz", **found)
    return found


@pytest.fixture
def same():
    """Asserts the same names in order, dtypes, shapes and bits."""

    def forms(tensors):
        return [(k, v.dtype, v.shape, v.tobytes()) for k, v in dict(tensors).items()]

    def check(found, expected):
        assert forms(found) == forms(expected)

    return check
