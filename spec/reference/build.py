"""Section 5.3: building a tensor from its checked segments."""

from collections.abc import Iterator

from .arithmetic import working_type
from .checks import part_checks
from .exponent import Classes
from .fields import unzigzag
from .model import Tensor
from .refusals import require
from .segments import Segment
from .tensors import ADD, OFFSET, Description


def build(tensor: Description, base: bytes | None, segments: list[Segment]) -> Tensor:
    elements = bytearray(tensor.d * tensor.dtype.size if base is None else base)
    if ADD in tensor.layers:
        _store_sum(elements, tensor, _sum(tensor, base, segments))
    for segment in segments:
        if tensor.layers[segment.layer] != ADD:
            _apply_integers(elements, tensor, base, segment)
    if tensor.extension.patch:
        checks = part_checks(bytes(elements), tensor.part_bytes)
        require(checks == tensor.result_checks, "result-check")
    return Tensor(tensor.name, tensor.dtype.name, tensor.shape, bytes(elements))


def _entries(
    tensor: Description, base: bytes | None, segment: Segment
) -> Iterator[tuple[int, float]]:
    """Pair each position of a segment with its value."""
    positions = segment.positions
    if isinstance(positions, Classes):
        assert base is not None
        positions = positions.positions(base, tensor.dtype.size)
    return zip(positions, segment.values, strict=True)


def _sum(tensor: Description, base: bytes | None, segments: list[Segment]) -> list[float]:
    working = working_type(tensor.dtype)
    total = [0.0] * tensor.d
    for segment in segments:
        if tensor.layers[segment.layer] == ADD:
            for p, v in _entries(tensor, base, segment):
                total[p] = working.clamp(working.round(total[p] + v))
    if tensor.transform is not None:
        tensor.transform.invert(total, tensor.shape, working)
        total = [working.clamp(x) for x in total]
    return total


def _store_sum(elements: bytearray, tensor: Description, total: list[float]) -> None:
    working, size, floats = working_type(tensor.dtype), tensor.dtype.size, tensor.dtype.format
    assert floats is not None
    for p, x in enumerate(total):
        element = slice(p * size, (p + 1) * size)
        if tensor.based:
            b = int.from_bytes(elements[element], "little")
            if not floats.is_finite(b):
                continue
            x = working.clamp(working.round(floats.widen(b) + x))
        elements[element] = floats.narrow(x).to_bytes(size, "little")


def _apply_integers(
    elements: bytearray, tensor: Description, base: bytes | None, segment: Segment
) -> None:
    """Apply a segment of a `replace` or `offset` layer."""
    size = tensor.dtype.size
    is_offset = tensor.layers[segment.layer] == OFFSET
    for p, v in _entries(tensor, base, segment):
        assert isinstance(v, int)
        element = slice(p * size, (p + 1) * size)
        if is_offset:
            v = (int.from_bytes(elements[element], "little") + unzigzag(v)) % 256**size
        elements[element] = v.to_bytes(size, "little")
