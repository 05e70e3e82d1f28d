"""`Reader` and `load`: messages from paths, files, pipes and sockets, a tensor at a time."""

import io
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import Any, Self

from .arrays import pack
from .errors import InputError
from .incremental import Decoder
from .layers.header import Key
from .wire.limits import Limits
from .wire.records import STRUCTURES
from .wire.refusals import refuse

# A length in a header is only a claim, so memory is committed as the bytes really come.
_READ_BYTES = 1 << 20


class Reader:
    """Iterates over the (name, tensor) pairs of one message; outside a mapping, names are numbers.

    It reads no byte past the message's end, so another `Reader` on the same stream gets the next
    message; `at_end()` tells whether there is one. A damaged message raises where the damage is,
    after the tensors before it. A file object or socket is left open. The other arguments are
    those of `Decoder`.
    """

    def __init__(
        self,
        source: Any,
        *,
        framework: str = "numpy",
        like: Any = None,
        dense: bool = True,
        base: Any = None,
        names: Collection[Key] | None = None,
        limits: Limits | None = None,
        threads: int | None = None,
    ) -> None:
        self._decoder = Decoder(
            framework=framework,
            like=like,
            dense=dense,
            base=base,
            names=names,
            limits=limits,
            threads=threads,
        )
        is_path = isinstance(source, str | os.PathLike)
        self._owned = open(source, "rb") if is_path else None  # noqa: SIM115
        stream = self._owned or source
        self._read = getattr(stream, "read", None) or getattr(stream, "recv", None)
        if self._read is None:
            hint = "; decode() takes bytes" if isinstance(source, bytes | bytearray) else ""
            raise InputError(
                f"expected a path, a file or a socket, not {type(source).__name__}{hint}"
            )
        if isinstance(stream, io.TextIOBase):
            raise InputError("the file is open for text: open it with 'rb', or use its .buffer")
        self._ready: list[tuple[Key, Any]] = []
        self._started = False

    def at_end(self) -> bool:
        """Whether the stream ended cleanly before this message's first byte. It may wait."""
        if not self._started and (chunk := self._next_chunk()):
            self._feed(chunk)
        return not self._started

    @property
    def structure(self) -> str:
        """ "tensor", "list" or "mapping"."""
        while self._decoder.structure is None:
            self._step()
        return self._decoder.structure

    @property
    def metadata(self) -> dict[str, Any]:
        """Reads ahead to the first tensor, if need be."""
        while not self._decoder.begun and not self._decoder.done:
            self._step()
        return self._decoder.metadata

    def read(self) -> Any:
        """All the tensors not yet taken: a mapping, a list or the one tensor."""
        tensors = dict(self)
        structure = STRUCTURES.index(self.structure)
        if not tensors and self.structure == "tensor":
            raise InputError("the message's one tensor was read already, or is not in names")
        return pack(structure, tensors)

    def __iter__(self) -> Iterator[tuple[Key, Any]]:
        return self

    def __next__(self) -> tuple[Key, Any]:
        while not self._ready:
            if self._decoder.done:
                self.close()
                raise StopIteration
            self._step()
        return self._ready.pop(0)

    def close(self) -> None:
        if self._owned:
            self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def _next_chunk(self) -> bytes:
        assert self._read
        chunk = self._read(min(self._decoder.needed, _READ_BYTES))
        if chunk is None or isinstance(chunk, str):
            raise InputError("the stream must be binary and blocking; Decoder serves other kinds")
        return chunk  # type: ignore[no-any-return]

    def _feed(self, chunk: bytes) -> None:
        self._started = True
        self._ready += self._decoder.feed(chunk).items()

    def _step(self) -> None:
        self._decoder.feed(b"")  # raises an earlier refusal again, before more is read
        if chunk := self._next_chunk():
            self._feed(chunk)
        else:
            self._decoder.close()


def load(
    source: Any,
    *,
    names: Collection[Key] | None = None,
    framework: str = "numpy",
    like: Any = None,
    dense: bool = True,
    base: Any = None,
    limits: Limits | None = None,
    threads: int | None = None,
) -> Any:
    """The message in the file at a path, or the next one on a stream. `names` picks tensors.

    A path must hold one message and nothing more. The other arguments are those of `decode`.
    """
    with ExitStack() as stack:
        is_path = isinstance(source, str | os.PathLike)
        file = stack.enter_context(open(source, "rb")) if is_path else source
        tensors = Reader(
            file,
            framework=framework,
            like=like,
            dense=dense,
            base=base,
            names=names,
            limits=limits,
            threads=threads,
        ).read()
        if is_path and file.read(1):
            why = "bytes follow the end of the message; to read several, pass an open file"
            raise refuse("trailing", why, file.tell() - 1 if file.seekable() else None)
        return tensors
