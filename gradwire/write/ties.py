"""Finding one array under several names, as tied weights are, so that all can decode alike."""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from ..format.base import Base
from ..format.wire.records import crc32c
from ..methods.stage import Codec
from ..tensors.arrays import Source
from ..tensors.dtypes import U8, DType
from ..tensors.frameworks import is_torch, is_wrapper
from ..tensors.identity import address_of, identity_of
from ..tensors.sparse import Sparse
from ..tensors.structure import Key
from .job import Job

# These hold all their tensors, as a lazy mapping's items do not.
_IN_MEMORY: tuple[type, ...] = type({}.items()), list


def is_lazy(items: Iterable[tuple[Key, Any]]) -> bool:
    return not isinstance(items, _IN_MEMORY)


class Ties:
    """The tensors of one message so far, by where they lie. It keeps no lazy one alive.

    With `send_once` it looks ahead for the arrays that will come again, as format 2 must mark them.
    """

    def __init__(
        self, items: Iterable[tuple[Key, Any]], base: Base | None, send_once: bool
    ) -> None:
        self.lazy, self._base = is_lazy(items), base
        self._repeated = _repeated(items) if send_once and not self.lazy else set()
        self._shared: dict[Hashable, list[tuple[Key, int, Codec]]] = {}
        self._seen: dict[Hashable, list[tuple[Key, Codec, list[weakref.ref[Any]]]]] = {}
        # Where the mapping holds its tensors anyway: each that is alone at its start so far.
        self._alone: dict[int, tuple[Key, Any, DType, tuple[int, ...], Codec] | None] = {}

    def first_name(self, key: Key, tensor: Any, source: Source, codec: Codec) -> Key:
        """The first name under which this array came, with this codec and an equal base."""
        if not self.lazy:
            start = _start(tensor)
            if start not in self._alone:
                self._alone[start] = key, tensor, source.dtype, source.shape, codec
                return key
            if alone := self._alone[start]:
                name, other, dtype, shape, its_codec = alone
                self._seen[dtype, shape, *map(identity_of, _parts(other))] = [(name, its_codec, [])]
                self._alone[start] = None
        parts, owners = _parts(tensor), []
        place: Hashable = (source.dtype, source.shape, *map(identity_of, parts))
        if self.lazy:
            # A lazy mapping may free a tensor, and put the next at its address or in its buffer.
            owners = [owner for part in parts if (owner := _owner(part))]
            if len(owners) < len(parts):
                return key
            place = place, checksums(source)
        earlier = self._seen.setdefault(place, [])
        for name, its_codec, its_owners in earlier:
            alive = all(owner() is not None for owner in its_owners)
            if alive and its_codec == codec and self._same_base(name, key, source):
                return name
        earlier.append((key, codec, owners))
        return key

    def mark(self, job: Job, tensor: Any) -> None:
        """Ties the job to an earlier one of the same array, codec and base, or lets later ones be
        tied to it."""
        context, codec = job.context, job.rule.codec
        if not self._repeated or not context.size or not _is_tensor(tensor):
            return
        if (place := _place(tensor)) not in self._repeated:
            return
        earlier = self._shared.setdefault(place, [])
        for name, number, its_codec in earlier:
            if its_codec == codec and self._same_base(name, context.name, job.source):
                job.tied_to = number
                return
        earlier.append((context.name, context.number, codec))
        job.shared = True

    def _same_base(self, first: Key, second: Key, source: Source) -> bool:
        base = self._base
        if base is None or base.is_one_array(first, second):
            return True
        # A lazy mapping may give both in one buffer.
        held = base.find(first, source.dtype, source.shape).tobytes()
        return held == base.find(second, source.dtype, source.shape).tobytes()


def _place(tensor: Any) -> Hashable:
    return str(tensor.dtype), tuple(tensor.shape), *map(identity_of, _parts(tensor))


def _repeated(items: Iterable[tuple[Key, Any]]) -> set[Hashable]:
    """The places of the arrays that come more than once."""
    tensors = [tensor for _, tensor in items if _is_tensor(tensor)]
    starts = list(map(_start, tensors))
    uses = Counter(starts)
    places = Counter(_place(x) for x, start in zip(tensors, starts, strict=True) if uses[start] > 1)
    return {place for place, count in places.items() if count > 1}


def _is_tensor(value: Any) -> bool:
    """Anything else is refused later, under its name."""
    is_nested = getattr(value, "is_nested", False)
    return hasattr(value, "dtype") and not is_nested and hasattr(value, "shape")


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


def _owner(array: Any) -> "weakref.ref[Any] | None":
    """While this lives, so does the array's memory, and nothing else can have its address."""
    found, by_identity = None, isinstance(identity_of(array), int)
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
