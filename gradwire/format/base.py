"""The base of a difference: tensors that both sides hold.

A message knows them by one digest, by the checks of their parts, or by a name for their state.
"""

import struct
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from ..errors import GradwireError, InputError, quoted
from ..tensors.device import DeviceElements, is_on_device
from ..tensors.dtypes import U8, Array, DType
from ..tensors.frameworks import dtype_of
from ..tensors.identity import identity_of
from ..tensors.inputs import read_tensor
from ..tensors.structure import MAPPING, Key, name_bytes, unpack
from .header import Header
from .wire.records import MAX_STATE_BYTES, crc32c
from .wire.refusals import refuse


class Base:
    """The caller's `base=`. Tensors are read when needed, so a lazy mapping need not fit memory."""

    def __init__(self, tensors: Any) -> None:
        structure, items, tree = unpack(tensors)
        self._named = structure == MAPPING
        self._tensors: Mapping[Any, Any] = tensors if self._named and not tree else dict(items)
        # A stream outlasts the digest, and its caller may change the base between two tensors.
        self._checksums: dict[Key, int] = {}
        # The first version that has all of its dtypes, once the digest is taken.
        self.version = 1

    @cached_property
    def digest(self) -> bytes:
        import hashlib

        digest, checksums = hashlib.sha256(), {}
        for key in sorted(self._tensors, key=name_bytes) if self._named else self._tensors:
            source = read_tensor(key, self._tensors[key])
            name, shape = key.encode() if self._named else b"", source.shape
            digest.update(struct.pack("<Q", len(name)) + name)
            digest.update(struct.pack(f"<BB{len(shape)}Q", source.dtype.id, len(shape), *shape))
            self.version = max(self.version, source.dtype.version)
            data = source.dense().view(U8)
            digest.update(data.data)
            checksums[key] = crc32c(data, 0)
        self._checksums = checksums
        return digest.digest()

    def same_as(self, other: "Base") -> bool:
        return self._tensors is other._tensors or self.digest == other.digest

    def holds(self, key: Key, tensor: Any) -> bool:
        """Whether that name is this very view of this very memory."""
        if not self._has(key):
            return False
        own = self._tensors[key]
        same_dtype = getattr(own, "dtype", None) == getattr(tensor, "dtype", None)
        return own is tensor or (identity_of(own) == identity_of(tensor) and same_dtype)

    def is_one_array(self, first: Key, second: Key) -> bool:
        # A lazy mapping may give both in one buffer.
        in_memory = isinstance(self._tensors, dict)
        return in_memory and self._has(second) and self.holds(first, self._tensors[second])

    def _has(self, key: Key) -> bool:
        return isinstance(key, str) == self._named and key in self._tensors

    def find_on_device(
        self, key: Key, dtype: DType, shape: tuple[int, ...]
    ) -> DeviceElements | None:
        """That tensor, if it fits and lies on an accelerator."""
        if self._has(key) and isinstance(self._tensors, dict):
            tensor = self._tensors[key]
            if is_on_device(tensor) and (dtype_of(tensor), tuple(tensor.shape)) == (dtype, shape):
                return DeviceElements(tensor)
        return None

    def find(
        self,
        key: Key,
        dtype: DType,
        shape: tuple[int, ...],
        error: Callable[[str], GradwireError] = InputError,
    ) -> Array:
        """The flat elements of that tensor. If the base has none that fit, it raises `error`."""
        if not self._has(key):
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


def state_name(follows: str | bytes | None) -> bytes | None:
    """The caller's `follows=`, as a state record holds it."""
    if follows is None:
        return None
    name = follows.encode(errors="surrogatepass") if isinstance(follows, str) else follows
    if not isinstance(name, bytes) or not 0 < len(name) <= MAX_STATE_BYTES:
        raise InputError(
            f"follows must be text of 1 to {MAX_STATE_BYTES} bytes, not {quoted(follows)}"
        )
    return name


def state_text(name: bytes) -> str | bytes:
    """What `follows=` was, or the bytes if they are no text."""
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name


def check_state(held: bytes | None, stated: bytes | None) -> None:
    if stated is None or stated == held:
        return
    why = f"the message holds changes to the state {quoted(state_text(stated))}"
    if held is None:
        raise refuse("state", why).advise("follows", "name the state that you hold as follows=")
    raise refuse("state", f"{why}, not to {quoted(state_text(held))}")


def base_elements(base: Base | None, key: Key, header: Header) -> Array:
    """What a stored tensor that is a difference was taken from."""
    if base is None:
        error = refuse("base-tensor", "the message is a difference").at(key)
        raise error.advise("base", "pass its tensors' base as base=")
    return base.find(key, header.dtype, header.shape, partial(refuse, "base-tensor"))
