"""No output reaches an input, by whatever name or stream."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gradwire as gw

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a shell and links")


@pytest.fixture(autouse=True)
def files(cli, tensors):
    np.save("a.npy", tensors["fc.weight"])
    gw.save("m.gw", tensors)
    gw.save("base.gw", {name: np.zeros_like(value) for name, value in tensors.items()})
    gw.save("step.gw", tensors, base=gw.load("base.gw"))
    os.link("a.npy", "hard.png")
    os.symlink("a.npy", "soft.png")
    os.symlink("absent/../a.npy", "roundabout")


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def shell(line):
    command = f"'{sys.executable}' -m gradwire {line}"
    return subprocess.run(command, shell=True, capture_output=True, text=True)


@pytest.mark.parametrize(
    "line",
    [
        "encode - -o a.npy --force < a.npy",
        "encode - -o hard.png --force < soft.png",
        "encode a.npy -o roundabout --force",
        "encode model.npz --base - -o base.gw --force < base.gw",
        "encode a.npy -o - >> hard.png",
        "encode - -o - < a.npy 1<> a.npy",
        "encode model.npz --base base.gw -o - >> base.gw",
        "decode - -o m.gw --format npz --force < m.gw",
        "decode m.gw -o - >> m.gw",
        "decode step.gw --base base.gw -o - >> base.gw",
        "inspect m.gw --json >> m.gw",
        "verify base.gw m.gw >> m.gw",
        "verify step.gw --base base.gw >> base.gw",
        "compare a.npy -c raw >> soft.png",
        "compare - -c raw --plot soft.png --force < a.npy",
    ],
)
def test_an_output_that_is_an_input_is_refused(line):
    before, ran = contents(), shell(line)
    assert (ran.returncode, ran.stderr.count("\n")) == (2, 1)
    assert "an input" in ran.stderr
    assert contents() == before


@pytest.mark.parametrize("line", ["encode a.npy -o n.gw 2>> a.npy", "inspect m.gw >> m.gw 2>&1"])
def test_not_even_the_complaint_goes_into_an_input(line):
    before = contents()
    assert shell(line).returncode == 2
    assert contents() == before


def test_a_partial_salvage_does_not_replace_its_base(cli):
    Path("step.gw").write_bytes(Path("step.gw").read_bytes()[:-40])
    before = contents()
    line = "decode step.gw --salvage --base base.gw -o base.gw --format npz --force"
    ran = cli.run(*line.split())
    assert (ran.code, contents()) == (2, before)
    assert "replace an input" in ran.err


def test_other_files_may_be_redirected(tensors):
    assert shell("encode - -o - < a.npy > n.gw 2>> log").returncode == 0
    assert np.array_equal(gw.load("n.gw"), tensors["fc.weight"])


def test_one_socket_may_be_both_input_and_output(tensors):
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-m", "gradwire", "encode", "-", "-o", "-", "-q"]
    with ours, theirs, subprocess.Popen(command, stdin=theirs, stdout=theirs):
        theirs.close()
        ours.sendall(Path("a.npy").read_bytes())
        ours.shutdown(socket.SHUT_WR)
        with ours.makefile("rb") as stream:
            assert np.array_equal(gw.decode(stream.read()), tensors["fc.weight"])
