"""`decode(out=)`: every tensor of `out` gets its values, or none is written.

Most tensors are decoded straight into their memory. Those whose writing could spoil another, or
could fail, are decoded aside and checked first. A difference from the very tensor that it fills is
staged as its changes, and written last.
"""

import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import InputError, MismatchError, quoted
from ..format.base import Base
from ..format.changes import Changes
from ..format.parser import StoredTensor, as_bytes
from ..tensors.device import DeviceElements, is_on_device
from ..tensors.dtypes import U8, Array, Buffer
from ..tensors.expected import Expected
from ..tensors.frameworks import from_torch, is_torch, is_wrapper, local_tensor, to_torch
from ..tensors.identity import identity_of
from ..tensors.inputs import read_tensor
from ..tensors.overlap import (
    Extent,
    all_apart,
    extent_of,
    first_overwritten,
    overlapping,
    overlaps_itself,
)
from ..tensors.structure import Key, unpack
from .batches import build_small
from .edits import Edits, same_changes, write
from .nesting import refuse_converted
from .reconstruct import TensorDecoder, check_values
from .staging import stage_all


class Destinations:
    """The tensors of `out`, each checked to be writable."""

    def __init__(self, out: Any, names: Collection[Key] | None = None) -> None:
        self.given, self.expected = out, Expected(out, names=names)
        refuse_converted(self.expected, "cannot be written in place")
        self._tensors = self.expected.tensors
        # The flat memory of those that a decoder can write straight into.
        self._memories: dict[Key, Array] = {}
        # Those whose elements can be written one by one in some other way.
        self._strided: dict[Key, Any] = {}
        # Those that only their own class can write.
        self._wrappers: list[Key] = []
        for key, tensor in self._tensors.items():
            try:
                self._admit(key, tensor)
            except InputError as error:
                raise error.at(key) from None
        if self.expected.tree:
            self._check_kept(dict(unpack(out).items))
        elif isinstance(out, Mapping) and not isinstance(out, dict):
            self._check_kept(out)

    def apart(self, data: Buffer) -> Buffer:
        """The message, copied if writing to `out` could change it."""
        if type(data) is bytes:
            return data
        view = as_bytes(data)
        if self._wrappers:
            return bytes(view)
        if isinstance(view.obj, bytes):
            return view
        message = extent_of(np.frombuffer(view, U8))
        return bytes(view) if any(map(message.meets, self._extents().values())) else view

    def fill(
        self, message: memoryview, stored: list[StoredTensor], base: Base | None, threads: int
    ) -> None:
        groups = self._sharing_memory()
        in_place = [one for one in stored if one.header.based and self._is_base(one.key, base)]
        if not in_place:
            return self._fill(message, stored, base, threads, groups, {})
        changes, aside = stage_all(in_place, base, threads, in_one_go=True), {}
        mixed = [group for group in groups if not group.keys() <= changes.keys()]
        for key in [key for group in mixed for key in group if key in changes]:
            aside[key] = self._changed_copy(key, changes.pop(key))
        edits = self._edits(changes, [group for group in groups if group not in mixed])
        others = [one for one in stored if one.key not in changes]
        for tensor in others:
            if not tensor.header.based:
                check_values(tensor)
        self._fill(message, others, base, threads, mixed, aside)
        try:
            edits.write(new=True)
        except BaseException:
            # The old values are not all kept, so an interrupt waits for the rest.
            edits.write(new=True)
            raise

    def edits_of(self, changes: dict[Key, list[Changes]]) -> Edits:
        """For changes to each of its tensors."""
        for key, own in changes.items():
            if own and self._target(key) is None:
                kind = type(self._tensors[key]).__name__
                raise InputError(f"this {kind} cannot be changed element by element").at(key)
        return self._edits(changes, self._sharing_memory())

    def _edits(self, changes: dict[Key, list[Changes]], groups: list[dict[Key, Extent]]) -> Edits:
        edits, repeated = Edits(), set[Key]()
        for group in groups:
            first, *others = group
            identity = identity_of(self._tensors[first])
            if all(
                identity_of(self._tensors[key]) == identity
                and same_changes(changes[key], changes[first])
                for key in others
            ):
                repeated.update(others)
            else:
                self._check_agreement(group, {k: self._changed_copy(k, changes[k]) for k in group})
        for key, own in changes.items():
            if key not in repeated:
                edits.add(key, self._tensors[key], self._target(key), own)
        return edits

    def _target(self, key: Key) -> Any:
        tensor = self._tensors[key]
        if is_on_device(tensor):
            return DeviceElements(tensor)
        return self._memories[key] if key in self._memories else self._strided.get(key)

    def _is_base(self, key: Key, base: Base | None) -> bool:
        same = base is not None and base.holds(key, self._tensors[key])
        return same and self._target(key) is not None

    def _changed_copy(self, key: Key, changes: list[Changes]) -> Array:
        source = read_tensor(key, self._tensors[key])
        values = source.values.copy()
        for one in changes:
            write(values, one)
        return values.reshape(source.shape)

    def _fill(
        self,
        message: memoryview,
        stored: list[StoredTensor],
        base: Base | None,
        threads: int,
        groups: list[dict[Key, Extent]],
        aside: dict[Key, Array],
    ) -> None:
        first = {*self._wrappers, *(key for group in groups for key in group)}
        # `out` may hold the base, under any name, so differences are built before any write.
        aside |= {
            tensor.key: TensorDecoder(tensor, base, True, threads).finish()
            for tensor in stored
            if (tensor.header.based or tensor.key in first) and tensor.key not in aside
        }
        for group in groups:
            self._check_agreement(group, aside)
        wrapped = {key: aside.pop(key) for key in self._wrappers}
        if wrapped:
            self._fill_wrappers(wrapped)
        for tensor, _, values in build_small(message, stored, dense=True, copy=False):
            key, target = tensor.key, self._tensors[tensor.key]
            if key in aside:
                _store(target, aside.pop(key))
            elif key in first:
                continue
            elif (memory := self._memories.get(key)) is None:
                if values is None:
                    values = TensorDecoder(tensor, base, True, threads).finish()
                _store(target, values)
            else:
                if values is not None:
                    memory[:] = values.ravel()
                else:
                    TensorDecoder(tensor, base, True, threads, memory).advance(last=True)
                if not isinstance(target, np.ndarray):
                    # Autograd must learn of a write that went round it.
                    sys.modules["torch"].autograd.graph.increment_version(target)
        # A wrapper hides its memory, so only now can it show that a plain tensor shares that.
        for key in wrapped if len(wrapped) < len(stored) else ():
            if from_torch(self._tensors[key]).tobytes() != wrapped[key].tobytes():
                why = "in out it shares memory with another tensor"
                raise MismatchError(f"{why}, but the message gives them different values").at(key)

    def _admit(self, key: Key, tensor: Any) -> None:
        array = tensor if type(tensor) is np.ndarray else self._as_array(key, tensor)
        if array is None:
            return
        flags = array.flags
        if not flags.writeable:
            raise InputError("out must be writable, but holds a read-only array")
        if not flags.c_contiguous:
            _check_distinct_elements(array)
        elif flags.aligned and array.dtype.isnative:
            self._memories[key] = array.ravel()
            return
        self._strided[key] = array.flat

    def _as_array(self, key: Key, tensor: Any) -> Array | None:
        """A plain array over the tensor's memory, if writing to that is all it takes."""
        if isinstance(tensor, np.ndarray):
            if not hasattr(tensor, "mask") or not tensor.flags.writeable:
                return np.asarray(tensor)
            if getattr(tensor, "hardmask", False) and np.any(tensor.mask):
                raise InputError("out holds an array with a hard mask, which cannot be overwritten")
        elif (
            not is_torch(tensor) or tensor.layout != sys.modules["torch"].strided or tensor.is_meta
        ):
            raise InputError("out must hold writable NumPy arrays or strided torch tensors")
        elif is_wrapper(tensor):
            # This refuses a sharded DTensor, and a class whose values could not be checked.
            from_torch(tensor)
            self._wrappers.append(key)
            return None
        elif tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg():
            return from_torch(tensor)
        _check_distinct_elements(tensor)
        return None

    def _check_kept(self, out: Mapping[Any, Any]) -> None:
        for key, extent in self._extents().items():
            if extent_of(out[key]) != extent:
                why = "out makes a new array for each look-up, so what was written would be lost"
                raise InputError(f"{why}: pass dict(out), and keep it").at(key)

    def _extents(self) -> dict[Key, Extent]:
        wrappers = set(self._wrappers)
        return {key: extent_of(x) for key, x in self._tensors.items() if key not in wrappers}

    def _sharing_memory(self) -> list[dict[Key, Extent]]:
        tensors = self._tensors.values()
        if len(tensors) < 2:
            return []
        # Asking NumPy for an address is slow beside the decoding of a small tensor.
        owners = {id(x) for x in tensors if type(x) is np.ndarray and x.flags.owndata}
        if len(owners) == len(tensors):
            return []
        if len(self._memories) == len(tensors) and all_apart(tensors):
            return []
        return overlapping(self._extents())

    def _check_agreement(self, group: dict[Key, Extent], values: dict[Key, Array]) -> None:
        written = {key: _as_in_memory(self._tensors[key], values[key]) for key in group}
        if (key := first_overwritten(group, written)) is not None:
            others = (k for k in group if k != key and group[k].meets(group[key]))
            why = f"in out it shares memory with {quoted(next(others))}"
            raise MismatchError(f"{why}, but the message gives them different values").at(key)

    def _fill_wrappers(self, values: dict[Key, Array]) -> None:
        """A class may refuse a write, round it or drop it, and only reading back tells."""
        tensors = {key: local_tensor(self._tensors[key]) for key in values}
        for key, tensor in tensors.items():
            _copy_and_read_back({key: tensor}, values, trial=True)
        before = {key: from_torch(tensor).copy() for key, tensor in tensors.items()}
        try:
            _copy_and_read_back(tensors, values, trial=False)
        except InputError:
            for key, tensor in tensors.items():
                with suppress(Exception):
                    _copy(tensor, before[key])
            raise
        for key in tensors:
            sys.modules["torch"].autograd.graph.increment_version(self._tensors[key])


def _check_distinct_elements(tensor: Any) -> None:
    if overlaps_itself(tensor):
        raise InputError("out holds a tensor whose elements overlap, such as an expanded one")


def _as_in_memory(tensor: Any, elements: Array) -> Array:
    if isinstance(tensor, np.ndarray):
        return elements.astype(tensor.dtype, copy=False)
    elements = elements.conj() if tensor.is_conj() else elements
    return np.asarray(-elements if tensor.is_neg() else elements)


def _store(tensor: Any, elements: Array) -> None:
    if not isinstance(tensor, np.ndarray):
        _copy(tensor.detach(), elements)
    elif hasattr(tensor, "mask"):
        tensor[...] = elements
    else:
        np.asarray(tensor)[...] = elements


def _copy(tensor: Any, elements: Array) -> None:
    torch = sys.modules["torch"]
    with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
        tensor.copy_(to_torch(elements))


def _copy_and_read_back(tensors: dict[Key, Any], values: dict[Key, Array], trial: bool) -> None:
    """All are written before any is read, since they may share memory. A `trial` writes clones."""
    written = {}
    try:
        for key, tensor in tensors.items():
            written[key] = tensor.detach().clone() if trial else tensor
            _copy(written[key], values[key])
        for key, tensor in written.items():
            if from_torch(tensor).tobytes() != values[key].tobytes():
                raise InputError("after copy_() it holds other values")
    except Exception as error:
        why = f"out holds a {type(tensors[key]).__name__} that cannot take the message's values"
        raise InputError(f"{why}: {error}").at(key) from error
