"""`AtomicFile`: a file appears whole or not at all."""

import errno
import os

import numpy as np
import pytest

import gradwire as gw

posix = pytest.mark.skipif(os.name != "posix", reason="needs modes, links and named pipes")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@posix
def test_a_link_is_followed_and_the_mode_kept(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_bytes(b"old")
    real.chmod(0o600)
    link.symlink_to(real)
    with gw.AtomicFile(link) as file:
        file.write(b"new")
        file.flush()
        assert real.read_bytes() == b"old"
    assert contents(tmp_path) == {"real": b"new", "link": b"new"}
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600


def test_a_failed_block_or_sync_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "the disk failed")

    (tmp_path / "a").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    for step in fail, int:
        atomic = gw.AtomicFile(tmp_path / "a")
        with pytest.raises(OSError, match="disk"), atomic as file:
            file.write(b"new")
            step()
        assert contents(tmp_path) == {"a": b"old"}


@pytest.mark.parametrize("links", [True, False])
def test_without_overwrite_the_first_to_commit_wins(tmp_path, monkeypatch, links):
    def refuse(*_):
        raise PermissionError

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(FileExistsError), gw.AtomicFile(tmp_path / "a", overwrite=False) as slow:
        slow.write(b"slow")
        with gw.AtomicFile(tmp_path / "a", overwrite=False) as quick:
            quick.write(b"quick")
    assert contents(tmp_path) == {"a": b"quick"}


@posix
def test_a_pipe_is_written_directly(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reading = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with gw.Writer(pipe) as writer:
        writer.write("w", np.ones(3))
    data = os.read(reading, 1000)
    os.close(reading)
    assert (data, writer.size) == (gw.encode({"w": np.ones(3)}), len(data))
    assert pipe.is_fifo()
