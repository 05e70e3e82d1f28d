"""Where a message's bytes go: memory, a stream as they come, or a path all at once."""

import io
import os
from typing import Any

from .._kernels import native
from ..errors import InputError
from ..tensors.dtypes import Buffer
from .atomic import AtomicFile

# Small records are gathered, so that a socket does not get a packet for each header.
_GATHER = 1 << 16
# A shorter message does best in memory that the allocator has kept. glibc maps the larger room on
# its own, and such a mapping keeps its huge pages as it grows.
_LONG, _ROOM = 16 << 20, 40 << 20


class MemorySink:
    """Bytes in memory. A BytesIO hands over its buffer, so the output is never held twice.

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


class Sink:
    """A file object or socket, which stays open, or a path, which only `commit` replaces.

    `size` counts the bytes that it has taken.
    """

    def __init__(self, target: Any) -> None:
        is_path = isinstance(target, str | os.PathLike)
        self._atomic = AtomicFile(target, buffering=0) if is_path else None
        stream: Any = self._atomic.file if self._atomic else target
        self._stream, self._held, self.size = stream, bytearray(), 0
        if not hasattr(stream, "write") and not hasattr(stream, "sendall"):
            raise InputError(f"expected a path, a file or a socket, not {type(stream).__name__}")
        if hasattr(stream, "encoding"):
            raise InputError("the file is open for text: open it with 'wb', or use its .buffer")

    def write(self, data: Buffer) -> None:
        self.size += len(data)
        if len(data) >= _GATHER:
            self._send_held()
            self._send(data)
        else:
            self._held += memoryview(data)
            if len(self._held) >= _GATHER:
                self._send_held()

    def flush(self) -> None:
        self._send_held()
        if hasattr(self._stream, "flush"):
            self._stream.flush()

    def commit(self) -> None:
        self.flush()
        if self._atomic:
            self._atomic.commit()

    def abandon(self) -> None:
        """Leaves the message without its end record, so that no reader takes it for whole."""
        if self._atomic:
            self._atomic.abandon()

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
