"""What a message decodes to."""

from dataclasses import dataclass

SINGLE, LIST, MAPPING = range(3)


@dataclass(frozen=True)
class Tensor:
    name: str  # Empty unless the structure is a mapping.
    dtype: str  # A name from section 5.1.
    shape: tuple[int, ...]
    data: bytes  # Little-endian elements in C order.


@dataclass(frozen=True)
class Message:
    structure: int
    metadata: bytes | None
    tensors: tuple[Tensor, ...]
