"""The base of a difference: tensors that both sides hold, known to a message by their digest."""

import struct
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from ..errors import GradwireError, InputError
from ..tensors.dtypes import U8, Array, DType
from ..tensors.inputs import read_tensor
from ..tensors.structure import Key, name_bytes, unpack
from .header import Header
from .wire.records import crc32c
from .wire.refusals import refuse


class Base:
    """The caller's `base=`. Tensors are read when needed, so a lazy mapping need not fit memory."""

    def __init__(self, tensors: Any) -> None:
        self._named = isinstance(tensors, Mapping)
        self._tensors: Mapping[Any, Any] = tensors if self._named else dict(unpack(tensors)[1])
        # A stream outlasts the digest, and its caller may change the base between two tensors.
        self._checksums: dict[Key, int] = {}

    @cached_property
    def digest(self) -> bytes:
        import hashlib

        digest, checksums = hashlib.sha256(), {}
        for key in sorted(self._tensors, key=name_bytes) if self._named else self._tensors:
            source = read_tensor(key, self._tensors[key])
            name, shape = key.encode() if self._named else b"", source.shape
            digest.update(struct.pack("<Q", len(name)) + name)
            digest.update(struct.pack(f"<BB{len(shape)}Q", source.dtype.id, len(shape), *shape))
            data = source.dense().view(U8)
            digest.update(data.data)
            checksums[key] = crc32c(data, 0)
        self._checksums = checksums
        return digest.digest()

    def same_as(self, other: "Base") -> bool:
        return self._tensors is other._tensors or self.digest == other.digest

    def find(
        self,
        key: Key,
        dtype: DType,
        shape: tuple[int, ...],
        error: Callable[[str], GradwireError] = InputError,
    ) -> Array:
        """The flat elements of that tensor. If the base has none that fit, it raises `error`."""
        if isinstance(key, str) != self._named or key not in self._tensors:
            raise error("the base has no such tensor").at(key)
        source = read_tensor(key, self._tensors[key])
        if source.dtype is not dtype or source.shape != shape:
            found = f"found {source.dtype} {source.shape}"
            raise error(f"expected {dtype.name} {shape} in the base, {found}").at(key)
        elements = source.dense()
        if self._checksums and self._checksums.get(key) != crc32c(elements.view(U8), 0):
            why = "the base's tensor has changed since the message began; pass a copy as base="
            raise error(why).at(key)
        return elements


def check_digest(base: Base | None, digest: bytes | None) -> None:
    if digest is not None and base is None:
        error = refuse("base-digest", "the message is a difference")
        raise error.advise("base", "pass its tensors' base as base=")
    if digest is not None and base and base.digest != digest:
        found = f"expected digest {digest[:8].hex()}, found {base.digest[:8].hex()}"
        raise refuse("base-digest", f"the message was made from another base: {found}")


def base_elements(base: Base | None, key: Key, header: Header) -> Array:
    """What a stored tensor that is a difference was taken from."""
    if base is None:
        raise refuse("base-tensor", "no base was given").at(key)
    return base.find(key, header.dtype, header.shape, partial(refuse, "base-tensor"))
