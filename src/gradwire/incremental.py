"""`Decoder`: a message decoded as its bytes arrive, with no I/O of its own."""

from collections.abc import Collection, Iterable
from typing import Any

from .base import Base, check_digest
from .building import Build
from .dtypes import Buffer
from .errors import DecodeError, InputError
from .expected import Expected
from .frameworks import deliverer_for, deliverer_like
from .layers.header import Key
from .layers.parser import Counting, Parser, as_bytes
from .pool import thread_count
from .wire.limits import Limits, limits_or_default
from .wire.metadata import unpack_metadata
from .wire.records import HEADER_BYTES, PREAMBLE_BYTES, STRUCTURES, read_preamble, truncated
from .wire.refusals import out_of_memory, refuse


class Decoder:
    """Decodes one message from chunks of any size, holding one record and one tensor at a time.

    A tensor that `feed` returns has passed every check, but the message is known to be whole only
    when `done` is true. After a refusal, every call raises it again. With `names`, other tensors
    are checked for damage and skipped. The other arguments are those of `decode`.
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
        self._deliver, self._dense = deliverer_for(framework), dense
        self._threads = thread_count(threads)
        self._expected = None if like is None else Expected(like)
        self._limits = Expected.limits(limits) if self._expected else limits_or_default(limits)
        self._base = None if base is None else Base(base)
        if isinstance(names, str) or not isinstance(names, Iterable | None):
            raise InputError(f"names must be a collection of names, such as [{names!r}]")
        self._names = None if names is None else dict.fromkeys(names)
        self._parser: Parser | None = None
        self._build: Build | None = None
        self._failure: BaseException | None = None
        self._held = bytearray()
        self._due = PREAMBLE_BYTES
        self._in_body = False

    @property
    def done(self) -> bool:
        return bool(self._parser and self._parser.ended and not self._failure)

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
        if self._failure:
            raise self._failure
        view = as_bytes(chunk)
        complete: dict[Key, Any] = {}
        try:
            while view:
                if self._parser and self._parser.ended:
                    offset = self._parser.chain.offset
                    raise refuse("trailing", "bytes follow the end of the message", offset)
                taken = self.needed
                self._held += view[:taken]
                view = view[taken:]
                if not self.needed:
                    self._advance(complete)
                elif not self._parser:
                    self._check_start()
        except BaseException as error:
            self._failure = out_of_memory() if isinstance(error, MemoryError) else error
            if isinstance(self._failure, DecodeError) and self._parser and self._parser.open:
                self._failure.at(self._parser.open.key)
            self._build = None
            raise self._failure from error.__cause__
        return complete

    def close(self) -> None:
        """Raises unless the whole message has come."""
        if not self._failure and not self.done:
            offset = (self._parser.chain.offset if self._parser else 0) + len(self._held)
            tensor = self._parser.open if self._parser else None
            self._failure = truncated(offset).at(tensor.key if tensor else None)
        if self._failure:
            raise self._failure

    def _check_start(self) -> None:
        """Refuses a wrong first byte at once, without waiting for the rest of the preamble."""
        try:
            read_preamble(self._held)
        except DecodeError as error:
            if error.refusal != "truncated":
                raise

    def _advance(self, complete: dict[Key, Any]) -> None:
        if not self._parser:
            structure, expected = read_preamble(self._held), self._expected
            if expected:
                expected.check_structure(structure)
            counting: Counting = "dense" if self._dense else "entries"
            expect = expected.check if expected else None
            self._parser = Parser(structure, self._limits, counting, expect, self._names)
        else:
            if not self._in_body:
                self._due, self._in_body = self._parser.chain.header(self._held, 0), True
                if self.needed:
                    return
            self._take_record(self._parser, complete)
        # A new buffer, since segments that are still being decoded are views of the old one.
        self._held, self._due, self._in_body = bytearray(), HEADER_BYTES, False

    def _take_record(self, parser: Parser, complete: dict[Key, Any]) -> None:
        tensor = parser.record(memoryview(self._held), 0, self._due)
        check_digest(self._base, parser.digest)
        if parser.ended:
            if self._expected:
                self._expected.check_complete(parser.keys)
            Expected.check_present(self._names or (), parser.keys)
        elif tensor and self._names is not None and tensor.key not in self._names:
            tensor.segments.clear()
        elif tensor:
            self._build = self._build or Build(tensor, self._base, self._dense, self._threads)
            if parser.open:
                self._build.advance()
                return
            model = self._expected.tensors[tensor.key] if self._expected else None
            deliver = self._deliver if model is None else deliverer_like(model)
            complete[tensor.key], self._build = self._build.finish(deliver), None
