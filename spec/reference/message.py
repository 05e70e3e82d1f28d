"""Section 4: what each kind of record means, and where it may stand."""

from . import records
from .base import base_digest, base_elements
from .build import build
from .fields import Body
from .limits import Limits
from .model import MAPPING, SINGLE, Message
from .refusals import require
from .segments import Segment, read_segment
from .tensors import Description, read_description


def decode(data: bytes, base: Message | None = None, limits: Limits | None = None) -> Message:
    """Decode exactly one message, or raise `Refusal`. `base` is an earlier result of `decode`."""
    limits = limits or Limits()
    reader = _Reader(records.read_preamble(data), base, limits)
    for offset, kind, body in records.read_records(data, limits):
        if kind == records.TENSOR:
            reader.tensor(Body(body))
        elif kind == records.SEGMENT:
            reader.segment(Body(body))
        elif kind == records.END:
            reader.end(Body(body), offset)
        elif kind == records.BASE:
            reader.base(Body(body))
        elif kind == records.METADATA:
            reader.metadata(body)
    return reader.message()


class _Reader:
    """The state between records. Building waits for the end, so refusing a huge shape is cheap."""

    def __init__(self, structure: int, offered_base: Message | None, limits: Limits) -> None:
        self._structure = structure
        self._limits = limits
        self._offered_base = offered_base
        self._base: Message | None = None
        self._metadata: bytes | None = None
        self._tensors: list[tuple[Description, bytes | None, list[Segment]]] = []
        self._names: set[str] = set()
        self._bytes = 0
        self._open = False

    def metadata(self, body: bytes) -> None:
        require(self._metadata is None and not self._tensors, "record-order")
        require(len(body) <= self._limits.max_metadata_bytes, "limit-metadata")
        self._metadata = body

    def base(self, body: Body) -> None:
        require(self._base is None and not self._tensors, "record-order")
        digest = body.take(32)
        body.finish()
        offered = self._offered_base
        require(offered is not None and base_digest(offered) == digest, "base-digest")
        self._base = offered

    def tensor(self, body: Body) -> None:
        require(not self._open, "record-order")
        number = len(self._tensors)
        require(number < self._limits.max_tensors, "limit-tensors")
        require(body.varint() == number, "tensor-number")
        named = self._structure == MAPPING
        tensor = read_description(body, named, self._limits, self._bytes)
        self._bytes += tensor.d * tensor.dtype.size
        require(not named or tensor.name not in self._names, "name-repeated")
        self._names.add(tensor.name)
        key = tensor.name if named else number
        start = base_elements(self._base, key, tensor) if tensor.based else None
        self._tensors.append((tensor, start, []))
        if tensor.layers:
            self._add_segment(body)
        body.finish()

    def segment(self, body: Body) -> None:
        require(self._open, "record-order")
        require(body.varint() == len(self._tensors) - 1, "tensor-number")
        self._add_segment(body)
        body.finish()

    def _add_segment(self, body: Body) -> None:
        tensor, _, segments = self._tensors[-1]
        segment = read_segment(body, tensor, segments[-1] if segments else None, self._limits)
        segments.append(segment)
        self._open = not segment.last

    def end(self, body: Body, offset: int) -> None:
        require(not self._open, "record-order")
        require(body.varint() == len(self._tensors), "end-count")
        require(self._structure != SINGLE or len(self._tensors) == 1, "single")
        require(body.varint() == offset, "end-offset")
        body.finish()

    def message(self) -> Message:
        tensors = tuple(build(*parts) for parts in self._tensors)
        return Message(self._structure, self._metadata, tensors)
