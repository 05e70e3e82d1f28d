"""Where a message's bytes go: memory, a stream as they come, or a path all at once."""

import io
import os
import stat
from contextlib import suppress
from typing import Any

from .._kernels import native
from ..errors import InputError
from ..tensors.dtypes import Buffer

# Small records are gathered, so that a socket does not get a packet for each header.
_GATHER = 1 << 16
# A shorter message does best in memory that the allocator has kept. glibc maps the larger room on
# its own, and such a mapping keeps its huge pages as it grows.
_LONG, _ROOM = 16 << 20, 40 << 20


class MemorySink:
    """A BytesIO grows in place and hands over its buffer, so the output is never held twice.

    A long message moves once, to memory in huge pages. Faulting in small ones can take
    several times as long as encoding.
    """

    def __init__(self) -> None:
        self._out, self._size = io.BytesIO(), 0

    def write(self, data: Buffer) -> None:
        before, self._size = self._size, self._size + len(data)
        if before <= _LONG < self._size:
            start, self._out = self.finish(), io.BytesIO(native.blank(_ROOM))
            self._out.write(start)
        self._out.write(data)

    def finish(self) -> bytes:
        self._out.truncate()
        return self._out.getvalue()


class StreamSink:
    """A file object or socket, which stays open."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._held = stream, bytearray()
        if not hasattr(stream, "write") and not hasattr(stream, "sendall"):
            raise InputError(f"expected a path, a file or a socket, not {type(stream).__name__}")
        if hasattr(stream, "encoding"):
            raise InputError("the file is open for text: open it with 'wb', or use its .buffer")

    def write(self, data: Buffer) -> None:
        if len(data) < _GATHER:
            self._held += memoryview(data)
        if len(data) >= _GATHER or len(self._held) >= _GATHER:
            self._send_held()
        if len(data) >= _GATHER:
            self._send(data)

    def flush(self) -> None:
        self._send_held()
        if hasattr(self._stream, "flush"):
            self._stream.flush()

    def commit(self) -> None:
        self.flush()

    def abandon(self) -> None:
        """Leaves the message without its end record, so that no reader takes it for whole."""

    def _send_held(self) -> None:
        held, self._held = self._held, bytearray()
        self._send(held)

    def _send(self, data: Buffer) -> None:
        view = memoryview(data)
        if not hasattr(self._stream, "write"):
            self._stream.sendall(view)
            return
        while view:
            # An unbuffered file may take only part; some file-like objects report nothing.
            taken = self._stream.write(view)
            if taken is None and isinstance(self._stream, io.RawIOBase):
                raise InputError("the stream must be blocking")
            view = view[len(view) if taken is None else taken :]


class PathSink(StreamSink):
    """A new file beside the target, which takes the target's place only when it is whole."""

    _temporary: str | None = None

    def __init__(self, path: "str | os.PathLike[str]") -> None:
        if os.fspath(path).endswith(os.sep):
            raise InputError(f"expected the path of a file, not of a folder: {os.fspath(path)!r}")
        try:
            mode: int | None = os.stat(path).st_mode
        except FileNotFoundError:
            mode = None
        self._target, self._process = os.path.realpath(path), os.getpid()
        if mode is not None and not stat.S_ISREG(mode):
            # A pipe or a device cannot be replaced.
            super().__init__(open(path, "wb", buffering=0))  # noqa: SIM115
            return
        folder = os.path.dirname(self._target)
        self._temporary = os.path.join(folder, f".gradwire-{os.urandom(8).hex()}.tmp")
        try:
            super().__init__(open(self._temporary, "xb", buffering=0))  # noqa: SIM115
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        if mode is not None:
            with suppress(OSError):
                os.chmod(self._temporary, stat.S_IMODE(mode))

    def commit(self) -> None:
        self.flush()
        if self._temporary:
            os.fsync(self._stream.fileno())
        self._stream.close()
        if self._temporary:
            os.replace(self._temporary, self._target)
            self._temporary = None

    def abandon(self) -> None:
        # There is no stream if the constructor was interrupted.
        with suppress(OSError, AttributeError):
            self._stream.close()
        if self._temporary:
            with suppress(OSError):
                os.unlink(self._temporary)
            self._temporary = None

    def __del__(self) -> None:
        # Not weakref.finalize, which could run before an exit handler that closes the writer.
        # A forked child leaves the file to its parent.
        if self._temporary and self._process == os.getpid():
            self.abandon()


def open_sink(target: Any) -> StreamSink:
    return PathSink(target) if isinstance(target, str | os.PathLike) else StreamSink(target)
