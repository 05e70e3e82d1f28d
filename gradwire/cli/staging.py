"""Replaces several files of a folder so that old and new are never there together.

The new files are made in a hidden folder, whose name says how far things have come:

    .new      being written, and thrown away by the next run
    .ready    whole; the old files are being removed
    .moving   the new files are being moved in

A run that finds one of the last two finishes it.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

_PLAN = "plan"


class Staging:
    """`key` tells apart the outputs that share a folder."""

    def __init__(self, folder: str, key: str) -> None:
        self._folder = folder
        prefix = f".gradwire-{hashlib.sha256(os.fsencode(key)).hexdigest()[:8]}"
        stages = (os.path.join(folder, f"{prefix}.{stage}") for stage in ("new", "ready", "moving"))
        self._new, self._ready, self._moving = stages

    @contextmanager
    def folder_made(self) -> Iterator[None]:
        """A new folder is removed again if the block fails."""
        is_new = not os.path.isdir(self._folder)
        os.makedirs(self._folder, exist_ok=True)
        try:
            yield
        except BaseException:
            if is_new:
                with suppress(OSError):
                    os.rmdir(self._folder)
            raise

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Waits for any other run in this folder, and clears up after one that was killed."""
        import fcntl  # Here, so that the other commands run on a system without it.

        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            self.discard()
            self._finish()
            try:
                yield
            finally:
                self.discard()
        finally:
            os.close(descriptor)

    def path(self, name: str) -> str:
        """Where to write the new file of this name."""
        os.makedirs(self._new, exist_ok=True)
        return os.path.join(self._new, name)

    def write(self, name: str, data: bytes) -> None:
        with open(self.path(name), "wb") as file:
            file.write(data)

    def discard(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._new)

    def commit(self, old: Sequence[str], new: Sequence[str]) -> None:
        """Removes `old`, and then moves in `new`, each in its order."""
        for name in new:
            with suppress(OSError):
                shutil.copymode(os.path.join(self._folder, name), self.path(name))
            _sync(self.path(name))
        if len(new) == 1 and set(old) <= set(new):
            os.replace(self.path(new[0]), os.path.join(self._folder, new[0]))
            return
        with open(self.path(_PLAN), "w") as file:
            json.dump({"old": old, "new": new}, file)
        _sync(self.path(_PLAN))
        os.rename(self._new, self._ready)
        self._finish()

    def _finish(self) -> None:
        if os.path.isdir(self._ready):
            for name in _planned(self._ready, "old"):
                with suppress(FileNotFoundError):
                    os.unlink(os.path.join(self._folder, name))
            os.rename(self._ready, self._moving)
        if os.path.isdir(self._moving):
            for name in _planned(self._moving, "new"):
                with suppress(FileNotFoundError):
                    os.replace(os.path.join(self._moving, name), os.path.join(self._folder, name))
            os.rename(self._moving, self._new)
            self.discard()


def _planned(stage: str, which: str) -> list[str]:
    with open(os.path.join(stage, _PLAN)) as file:
        return [os.path.basename(name) for name in json.load(file)[which]]


def _sync(path: str) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
