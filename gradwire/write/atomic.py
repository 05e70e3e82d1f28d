"""`AtomicFile`: a file that appears whole or not at all."""

import errno
import os
import stat
from contextlib import suppress
from typing import IO

from ..errors import InputError


class AtomicFile:
    """A new binary `file` beside `path`, which takes that path's place on `commit()`.

    A symbolic link is followed, and a file that is replaced passes on its mode. A pipe or a device
    cannot be replaced, so it is written directly. `buffering` is that of `open`.
    """

    _temporary: str | None = None

    def __init__(
        self, path: "str | os.PathLike[str]", *, overwrite: bool = True, buffering: int = -1
    ) -> None:
        if os.fspath(path).endswith(os.sep):
            raise InputError(f"expected the path of a file, not of a folder: {os.fspath(path)!r}")
        try:
            mode: int | None = os.stat(path).st_mode
        except FileNotFoundError:
            mode = None
        self._target, self._overwrite = os.path.realpath(path), overwrite
        self._process = os.getpid()
        if mode is None or stat.S_ISREG(mode):
            folder = os.path.dirname(self._target)
            self._temporary = os.path.join(folder, f".gradwire-{os.urandom(8).hex()}.tmp")
        try:
            access = "xb" if self._temporary else "wb"
            self.file: IO[bytes] = open(self._temporary or path, access, buffering)  # noqa: SIM115
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        if self._temporary and mode is not None:
            with suppress(OSError):
                os.chmod(self._temporary, stat.S_IMODE(mode))

    def commit(self) -> None:
        try:
            self.file.flush()
            if self._temporary:
                os.fsync(self.file.fileno())
            self.file.close()
            if self._temporary:
                self._publish(self._temporary)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Closes the file and removes its temporary name. After `commit` nothing is lost."""
        # There is no file if the constructor was interrupted.
        with suppress(OSError, AttributeError):
            self.file.close()
        if self._temporary:
            with suppress(OSError):
                os.unlink(self._temporary)
            self._temporary = None

    def _publish(self, temporary: str) -> None:
        if not self._overwrite:
            # Unlike a rename, a link fails if the name was taken while the file was written.
            with suppress(OSError):
                return os.link(temporary, self._target)
            # Either it was, or this file system has no links.
            if os.path.lexists(self._target):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), self._target)
        os.replace(temporary, self._target)

    def __enter__(self) -> IO[bytes]:
        return self.file

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        (self.abandon if failure else self.commit)()

    def __del__(self) -> None:
        # Not weakref.finalize, which could run before an exit handler that commits the file.
        # A forked child leaves the file to its parent.
        if self._temporary and self._process == os.getpid():
            self.abandon()
