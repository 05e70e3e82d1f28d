"""Finding one array under several names, as tied weights are, so that all can decode alike."""

import weakref
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from ..format.base import Base
from ..format.wire.records import crc32c
from ..methods.stage import Codec
from ..tensors.arrays import Source
from ..tensors.dtypes import U8, Array, DType
from ..tensors.frameworks import is_torch, is_wrapper
from ..tensors.overlap import address_of
from ..tensors.sparse import Sparse
from ..tensors.structure import Key

# These hold all their tensors, as a lazy mapping's items do not.
_IN_MEMORY: tuple[type, ...] = type({}.items()), list


class Ties:
    """The tensors of one message so far, by where they lie. It keeps no lazy one alive."""

    def __init__(self, items: Iterable[tuple[Key, Any]], base: Base | None) -> None:
        self.lazy, self._base = not isinstance(items, _IN_MEMORY), base
        self._seen: dict[Hashable, list[tuple[Key, Codec, list[weakref.ref[Any]]]]] = {}
        # Where the mapping holds its tensors anyway: each that is alone at its start so far.
        self._alone: dict[int, tuple[Key, Any, DType, tuple[int, ...], Codec] | None] = {}

    def first_name(
        self, key: Key, tensor: Any, source: Source, base: Array | None, codec: Codec
    ) -> Key:
        """The first name under which this array came, with this codec and an equal base."""
        if not self.lazy:
            start = _start(tensor)
            if start not in self._alone:
                self._alone[start] = key, tensor, source.dtype, source.shape, codec
                return key
            if alone := self._alone[start]:
                name, other, dtype, shape, its_codec = alone
                self._seen[dtype, shape, *map(_address, _parts(other))] = [(name, its_codec, [])]
                self._alone[start] = None
        parts, owners = _parts(tensor), []
        place: Hashable = (source.dtype, source.shape, *map(_address, parts))
        if self.lazy:
            # A lazy mapping may free a tensor, and put the next at its address or in its buffer.
            owners = [owner for part in parts if (owner := _owner(part))]
            if len(owners) < len(parts):
                return key
            place = place, checksums(source)
        earlier = self._seen.setdefault(place, [])
        for name, its_codec, its_owners in earlier:
            alive = all(owner() is not None for owner in its_owners)
            if alive and its_codec == codec and self._same_base(name, source, base):
                return name
        earlier.append((key, codec, owners))
        return key

    def _same_base(self, name: Key, source: Source, base: Array | None) -> bool:
        if self._base is None or base is None:
            return True
        found = self._base.find(name, source.dtype, source.shape)
        return np.array_equal(found.view(U8), base.view(U8))


def _start(tensor: Any) -> int:
    """Cheap to find, and equal for tensors that are tied."""
    if isinstance(tensor, np.ndarray):
        return address_of(tensor)
    try:
        return tensor.data_ptr() if is_torch(tensor) and not is_wrapper(tensor) else 0
    except RuntimeError:
        return 0


def _parts(tensor: Any) -> tuple[Any, ...]:
    if isinstance(tensor, Sparse):
        return tensor.indices, tensor.values
    if is_torch(tensor) and str(tensor.layout) == "torch.sparse_coo":
        return tensor._indices(), tensor._values()
    return (tensor,)


def _address(array: Any) -> Hashable:
    """Equal for two live arrays of one dtype only if they are the same view of the same memory."""
    if isinstance(array, np.ndarray):
        return "cpu", address_of(array), array.shape, array.strides, array.dtype.isnative
    if is_torch(array) and not array.is_neg():
        # Other layouts, and subclasses that wrap other tensors, have no memory of their own.
        with suppress(RuntimeError):
            if array.untyped_storage().data_ptr():
                strides = tuple(step * array.element_size() for step in array.stride())
                return str(array.device), array.data_ptr(), tuple(array.shape), strides, True
    return id(array)


def _owner(array: Any) -> "weakref.ref[Any] | None":
    """While this lives, so does the array's memory, and nothing else can have its address."""
    found, by_identity = None, isinstance(_address(array), int)
    while array is not None:
        with suppress(TypeError):
            found = weakref.ref(array)
        if by_identity:
            break
        if isinstance(array, np.ndarray):
            array = array.base
        elif isinstance(array, memoryview):
            array = array.obj
        else:
            array = array.untyped_storage() if is_torch(array) else None
    return found


def checksums(source: Source) -> tuple[int, ...]:
    parts = source.values, source.positions
    return tuple(crc32c(part.view(U8), 0) for part in parts if part is not None)
