"""Section 4.3: the digest of a base, and finding a tensor in it."""

import hashlib
import struct

from .dtypes import BY_NAME
from .model import MAPPING, Message
from .refusals import Refusal, require
from .tensors import Description


def base_digest(base: Message) -> bytes:
    tensors = list(base.tensors)
    if base.structure == MAPPING:
        tensors.sort(key=lambda tensor: tensor.name.encode())
    digest = hashlib.sha256()
    for tensor in tensors:
        name, rank = tensor.name.encode(), len(tensor.shape)
        digest.update(struct.pack("<Q", len(name)) + name)
        digest.update(struct.pack(f"<BB{rank}Q", BY_NAME[tensor.dtype].id, rank, *tensor.shape))
        digest.update(tensor.data)
    return digest.digest()


def base_elements(base: Message | None, key: str | int, tensor: Description) -> bytes:
    """Give the elements that a based tensor starts from. `key` is its name or its number."""
    if base is None:
        raise Refusal("base-tensor")
    for number, held in enumerate(base.tensors):
        if key == (held.name if base.structure == MAPPING else number):
            require(held.dtype == tensor.dtype.name and held.shape == tensor.shape, "base-tensor")
            return held.data
    raise Refusal("base-tensor")
