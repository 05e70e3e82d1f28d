"""`Decoder`: a message decoded as its bytes arrive, with no I/O of its own."""

import copy
import threading
from collections.abc import Collection, Iterable
from typing import Any

from ..errors import DecodeError, GradwireError, InputError
from ..format.base import Base, check_digest
from ..format.parser import Counting, Parser, as_bytes
from ..format.segment import read_segment
from ..format.wire.fields import Cursor
from ..format.wire.limits import Limits, limits_or_default
from ..format.wire.metadata import unpack_metadata
from ..format.wire.records import HEADER_BYTES, PREAMBLE_BYTES, read_preamble, truncated
from ..format.wire.refusals import out_of_memory, refuse
from ..tensors.dtypes import Buffer
from ..tensors.expected import Expected
from ..tensors.frameworks import converter_for
from ..tensors.structure import STRUCTURES, Key
from ..threads import thread_count
from .reconstruct import TensorDecoder


class Decoder:
    """Decodes one message from chunks of any size, holding one record and one tensor at a time.

    A tensor that `feed` returns has passed every check, but the message is known to be whole only
    when `done` is true. After a refusal, every call raises it again. With `names`, other tensors
    are checked for damage and skipped. The other arguments are those of `decode`.

    A `feed` that raises leaves the tensors that it had completed in `unreturned`. If it was
    interrupted, every later call raises. A copy or a pickle goes on from the same byte.
    """

    def __init__(
        self,
        *,
        framework: str = "numpy",
        like: Any = None,
        dense: bool = True,
        base: Any = None,
        names: Collection[Key] | None = None,
        limits: Limits | None = None,
        threads: int | None = None,
    ) -> None:
        self._convert, self._dense = converter_for(framework), dense
        self._threads = thread_count(threads)
        self._expected = None if like is None else Expected(like)
        self._converters = self._expected.converters() if self._expected else {}
        self._limits = limits_or_default(limits, like is not None)
        self._base = None if base is None else Base(base)
        if isinstance(names, str) or not isinstance(names, Iterable | None):
            raise InputError(f"names must be a collection of names, such as [{names!r}]")
        self._names = None if names is None else dict.fromkeys(names)
        self._parser: Parser | None = None
        self._build: TensorDecoder | None = None
        self._failure: GradwireError | None = None
        self._held = bytearray()
        self._due = PREAMBLE_BYTES
        self._in_body = False
        # The offset and bytes of each segment that waits for the rest of its Sparse.
        self._waiting: list[tuple[int, memoryview]] = []
        # Set while a chunk is taken in, and so for ever if that is interrupted.
        self._feeding = False
        self._lock = threading.RLock()
        self.unreturned: dict[Key, Any] = {}

    @property
    def done(self) -> bool:
        return bool(self._parser and self._parser.ended and not (self._failure or self._feeding))

    @property
    def begun(self) -> bool:
        """Whether the first tensor has begun, and so any metadata has come."""
        return bool(self._parser and self._parser.keys)

    @property
    def needed(self) -> int:
        """How many more bytes are certain to belong to this message. Zero once it is done."""
        return 0 if self.done else self._due - len(self._held)

    @property
    def structure(self) -> str | None:
        """ "tensor", "list" or "mapping", once the first bytes have come."""
        return STRUCTURES[self._parser.structure] if self._parser else None

    @property
    def metadata(self) -> dict[str, Any]:
        """Empty until it has come, or if there is none."""
        return unpack_metadata(self._parser.metadata if self._parser else None)

    def feed(self, chunk: Buffer) -> dict[Key, Any]:
        """The tensors that this chunk completes, by name, or by number outside a mapping."""
        view = as_bytes(chunk)
        complete: dict[Key, Any] = {}
        try:
            with self._lock:
                self._check_usable()
                self._feeding = True
                self._take(view, complete)
                self._feeding = False
                return complete
        except BaseException:
            # Even an interrupt on the way out must not let the message end without these.
            if complete:
                with self._lock:
                    self._feeding, self.unreturned = True, complete
            raise

    def close(self) -> None:
        """Raises unless the whole message has come."""
        with self._lock:
            self._check_usable()
            if not self.done:
                offset = (self._parser.chain.offset if self._parser else 0) + len(self._held)
                raise self._refused(truncated(offset))

    def __getstate__(self) -> dict[str, Any]:
        """Everything that decoding changes is copied here, so a shallow copy stands alone too."""
        with self._lock:
            if not self._failure:
                self._check_usable()
            try:
                if self._build:
                    self._build.wait()
            except (DecodeError, MemoryError) as error:
                self._refused(error)
            except BaseException:
                self._feeding = True
                raise
            # Parsed segments are views, which cannot be copied: they are parsed again instead.
            memo: dict[int, Any] = {id(self._expected): self._expected}
            if self._parser and self._parser.open:
                memo[id(self._parser.open.segments)] = []
            changing = "_parser", "_build", "_held", "_failure", "unreturned"
            state = vars(self) | {name: copy.deepcopy(vars(self)[name], memo) for name in changing}
            waiting = [(offset, bytes(data)) for offset, data in self._waiting]
            return state | {"_base": copy.copy(self._base), "_waiting": waiting, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())
        self._waiting = [(offset, memoryview(data)) for offset, data in self._waiting]
        if self._parser and (tensor := self._parser.open):
            cursors = (
                Cursor(data, at, self._limits, self._parser.version) for at, data in self._waiting
            )
            tensor.segments += [read_segment(cursor, tensor.header) for cursor in cursors]

    def _decodes_like(self, other: "Decoder") -> bool:
        """Whether the two were given options that mean the same."""

        def options(decoder: Decoder) -> tuple[object, ...]:
            like = decoder._expected
            tensors = like.tensors.items() if like else ()
            kinds = {
                key: (type(tensor), getattr(tensor, "device", None)) for key, tensor in tensors
            }
            expected = like and (like.structure, like.forms, kinds)
            return decoder._convert, decoder._dense, decoder._names, decoder._limits, expected

        if self._base and other._base:
            return options(self) == options(other) and self._base.same_as(other._base)
        return options(self) == options(other) and self._base is other._base

    def _check_usable(self) -> None:
        if self._failure:
            raise self._failure
        if self._feeding:
            raise InputError("an earlier call was interrupted, so part of the message is lost")

    def _refused(self, error: GradwireError | MemoryError) -> GradwireError:
        failure = out_of_memory() if isinstance(error, MemoryError) else error
        tensor = self._parser.open if self._parser else None
        self._failure, self._build = failure.at(tensor.key if tensor else None), None
        return failure

    def _take(self, view: memoryview, complete: dict[Key, Any]) -> None:
        try:
            while view:
                if self._parser and self._parser.ended:
                    offset = self._parser.chain.offset
                    raise refuse("trailing", "bytes follow the end of the message", offset)
                taken = self._due - len(self._held)
                self._held += view[:taken]
                view = view[taken:]
                if len(self._held) == self._due:
                    self._advance(complete)
                elif not self._parser:
                    self._check_start()
        except (GradwireError, MemoryError) as error:
            raise self._refused(error) from error.__cause__

    def _check_start(self) -> None:
        """Refuses a wrong first byte at once, without waiting for the rest of the preamble."""
        try:
            read_preamble(self._held)
        except DecodeError as error:
            if error.refusal != "truncated":
                raise

    def _advance(self, complete: dict[Key, Any]) -> None:
        if not self._parser:
            preamble, expected = read_preamble(self._held), self._expected
            if expected:
                expected.check_structure(preamble.structure)
            counting: Counting = "dense" if self._dense else "entries"
            expect = expected.check if expected else None
            self._parser = Parser(preamble, self._limits, counting, expect, self._names)
        else:
            if not self._in_body:
                self._due, self._in_body = self._parser.chain.header(self._held, 0), True
                if len(self._held) < self._due:
                    return
            self._take_record(self._parser, complete)
        # A new buffer, since segments that are still being decoded are views of the old one.
        self._held, self._due, self._in_body = bytearray(), HEADER_BYTES, False

    def _take_record(self, parser: Parser, complete: dict[Key, Any]) -> None:
        record = memoryview(self._held)
        tensor = parser.record(record, 0, self._due)
        check_digest(self._base, parser.digest)
        if parser.ended:
            if self._expected:
                self._expected.check_complete(parser.keys)
            Expected.check_present(self._names or (), parser.keys)
        elif tensor and self._names is not None and tensor.key not in self._names:
            tensor.segments.clear()
        elif tensor:
            self._build = self._build or TensorDecoder(
                tensor, self._base, self._dense, self._threads
            )
            if parser.open:
                self._build.advance()
                if tensor.segments and (offset := tensor.segments[-1].offset):
                    self._waiting.append((offset, record[offset - parser.chain.offset :]))
                return
            convert = self._converters.get(tensor.key, self._convert)
            complete[tensor.key], self._build = self._build.finish(convert), None
            self._waiting.clear()
