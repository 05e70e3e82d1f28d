"""`Writer` and `save`: messages to paths, files, pipes and sockets."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

from .._kernels import ieee
from ..errors import CodecError, InputError
from ..format.wire.limits import Limits
from ..methods.rules import CodecLike, Rules
from ..methods.stage import Codec
from ..tensors.nested.tree import Tree
from ..tensors.structure import MAPPING, SINGLE, STRUCTURES, Key, name_bytes, unpack
from .message import MessageWriter
from .sinks import Sink


def _refuse_total_bytes(codec: Codec) -> None:
    if codec.total_bytes is not None:
        raise CodecError(
            "a Writer cannot share budget(bytes=) among tensors that it has not seen: "
            "use bits= or error=, or save()"
        )


class Writer:
    """Writes one message a tensor at a time, with no seeking.

    The message is whole only after `close()`, and only then does it replace the file at a path. If
    `write` refuses a tensor, nothing of it was written and the writer goes on. Leaving a `with`
    block by an exception abandons the message, and so does dropping the writer, or a call that is
    interrupted or fails once it has begun to write. A file object or socket is left open. Threads
    take turns.

    `structure` is "mapping", "list" or "tensor". The other arguments are those of `encode`.
    """

    def __init__(
        self,
        target: Any,
        codec: CodecLike = "lossless",
        *,
        structure: str = "mapping",
        metadata: Mapping[str, Any] | None = None,
        seed: int | None = None,
        nonfinite: str = "raise",
        base: Any = None,
        follows: str | bytes | None = None,
        version: int | None = None,
        tree: Tree | None = None,
        limits: Limits | None = None,
        threads: int | None = None,
    ) -> None:
        if structure not in STRUCTURES:
            raise InputError(f"structure must be one of {', '.join(STRUCTURES)}, not {structure!r}")
        self._structure = STRUCTURES.index(structure)
        self._rules = Rules(codec, _refuse_total_bytes)
        options = metadata, seed, nonfinite, base, version, threads
        self._message = MessageWriter(
            self._structure, *options, follows=follows, tree=tree, limits=limits
        )
        self._names: set[Key] = set()
        self._sink = Sink(target)
        self._state, self._broken = "open", False
        self._lock, self._writing = threading.RLock(), False
        self._run_or_abandon(lambda: self._message.start(self._sink.write))

    @property
    def size(self) -> int:
        """The bytes of the message so far, which a pipe or a socket cannot tell."""
        return self._sink.size

    def write(self, name: str | None, tensor: Any, codec: CodecLike | None = None) -> None:
        """`name` is None outside a mapping. `codec` replaces the writer's for this tensor."""
        begun: list[Key] = []
        try:
            with self._lock:
                self._check_idle()
                if self._state != "open":
                    raise InputError(f"the writer is {self._state}")
                try:
                    self._writing = True
                    self._write(name, tensor, codec, begun)
                finally:
                    self._writing = False
        except BaseException:
            # Even if all of the tensor went out, the caller cannot know, and might send it twice.
            if begun:
                self._break()
            raise

    def close(self) -> None:
        with self._lock:
            self._check_idle()
            if self._state == "abandoned":
                raise InputError("the writer is abandoned, so its message was never finished")
            if self._state == "open":
                if self._structure == SINGLE and not self._names:
                    self.abandon()
                    raise InputError("a message of one tensor was given none")
                # Until it is closed, so that a second try cannot end the message twice.
                self._state, self._broken = "abandoned", True
                self._run_or_abandon(self._rules.warn_unused, self._message.end, self._sink.commit)
                self._state = "closed"

    def abandon(self) -> None:
        """Gives up. A file at the path stays as it was; a stream's reader finds a truncation."""
        with self._lock:
            if self._state != "closed":
                self._state = "abandoned"
                self._sink.abandon()

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot copy or pickle a Writer: two cannot share an open stream")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure:
            self.abandon()
        elif self._state != "abandoned" or self._broken:
            self.close()

    @ieee
    def _write(
        self, name: str | None, tensor: Any, codec: CodecLike | None, begun: list[Key]
    ) -> None:
        key: Key = self._message.count
        if self._structure == MAPPING:
            key = name_bytes(name).decode()
        elif name is not None or (self._structure == SINGLE and key):
            raise InputError("only a mapping has names, and only a mapping or list a second tensor")
        if key in self._names:
            raise InputError("a tensor of this name was written already").at(key)
        rules = self._rules if codec is None else Rules(codec, _refuse_total_bytes)
        ((job, plan),) = self._message.plans([(key, tensor)], rules)
        records = list(self._message.records(job.context, plan))
        begun.append(key)
        self._run_or_abandon(lambda: self._message.add(records), self._sink.flush)
        self._message.demands.add(job, 0)
        self._names.add(key)

    def _run_or_abandon(self, *steps: Callable[[], object]) -> None:
        """After a failed write the stream is in an unknown place, so nothing more may follow."""
        try:
            for step in steps:
                step()
        except BaseException:
            self._break()
            raise

    def _break(self) -> None:
        self._broken = True
        self.abandon()

    def _check_idle(self) -> None:
        """The lock lets in its own thread, as from a signal handler or a rule."""
        if self._writing:
            raise InputError("the writer is in the middle of a write, or that was interrupted")


def save(
    target: Any,
    tensors: Any,
    codec: CodecLike = "lossless",
    *,
    metadata: Mapping[str, Any] | None = None,
    seed: int | None = None,
    nonfinite: str = "raise",
    base: Any = None,
    follows: str | bytes | None = None,
    version: int | None = None,
    tree: Tree | None = None,
    limits: Limits | None = None,
    threads: int | None = None,
) -> int:
    """Writes what `encode` would give, a segment at a time, and returns its size.

    The file at a path is replaced atomically: whatever fails, it is the old one or the new one.
    """
    structure, items, tree = unpack(tensors, tree)
    rules = Rules(codec)
    options = metadata, seed, nonfinite, base, version, threads
    message = MessageWriter(
        structure, *options, follows=follows, items=items, tree=tree, limits=limits
    )
    sink = Sink(target)
    try:
        size = message.write_all(sink.write, items, rules)
        sink.commit()
    except BaseException:
        sink.abandon()
        raise
    return size
