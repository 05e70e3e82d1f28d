"""A subscriber's tensors, matched to those of a revision."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

import gradwire as gw

from . import arrays
from .layout import Layout, Tensor, checksums, digest
from .manifest import Entry
from .shards import is_dtensor


class Weights:
    """The tensors are plain ones. They may be tied here and not in the revision, or the other way
    round.

    `parts` has views of each part's cells. `copies` pairs a tensor with the one that the revision
    ties it to. `repeats` maps a name of the revision to an earlier one that has its memory here.
    """

    def __init__(self, tensors: Mapping[str, Any], layout: Layout) -> None:
        self.layout, self._tensors = layout, tensors
        self.copies: list[tuple[Any, Any]] = []
        self.repeats: dict[str, str] = {}
        chosen: dict[str, Any] = {}
        owners: dict[Hashable, Tensor] = {}
        for tensor in layout.tensors:
            mine = [
                _matched(tensor, name, tensors[name]) for name in tensor.names if name in tensors
            ]
            if not mine:
                raise _mismatch("the revision has a tensor that the weights lack", tensor.name)
            distinct = {arrays.identity(value): value for value in mine}
            chosen[tensor.name], *others = distinct.values()
            self.copies += [(other, chosen[tensor.name]) for other in others]
            for key in distinct:
                first = owners.setdefault(key, tensor)
                if first is not tensor and tensor.parts:
                    is_copy = any(arrays.identity(chosen[t.name]) != key for t in (first, tensor))
                    if first.cuts != tensor.cuts or is_copy:
                        why = f"the weights tie it to {first.name!r}, and the revision does not"
                        raise _mismatch(why, tensor.name)
                    self.repeats[tensor.name] = first.name
        published = {name for tensor in layout.tensors for name in tensor.names}
        for name, value in tensors.items():
            if name not in published and arrays.identity(value) not in owners:
                raise _mismatch("the weights have a tensor that the revision lacks", name)
        self.parts = [
            {name: cell.box.of(chosen[name]) for name, cell in part.items()}
            for part in layout.parts
        ]

    def is_of(self, given: Mapping[str, Any]) -> bool:
        """Whether the mapping still has the tensors that it had."""
        now, then = writable(given), self._tensors
        return now.keys() == then.keys() and all(
            arrays.identity(now[name]) == arrays.identity(then[name]) for name in now
        )

    def digest(self) -> str:
        return digest(map(checksums, self.parts))

    def equal(self, revision: Entry) -> bool:
        return self.digest() == revision.digest and all(
            gw.checksum(copy) == gw.checksum(source) for copy, source in self.copies
        )

    def check_repeats(self, sums: list[list[int]]) -> None:
        """Raises unless names that share memory are to get the same values, by their checksums."""
        cells = {
            (name, cell.box): value
            for part, values in zip(self.layout.parts, sums, strict=True)
            for (name, cell), value in zip(part.items(), values, strict=True)
        }
        for (name, box), value in cells.items():
            if (first := self.repeats.get(name)) is not None and cells[first, box] != value:
                raise _mismatch(f"the weights tie it to {first!r}, which gets other values", name)

    def fill_copies(self) -> None:
        for target, source in self.copies:
            arrays.assign(target, source)


def allocate(layout: Layout, framework: str) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for tensor in layout.tensors:
        zeros = np.zeros(tensor.shape, gw.numpy_dtype(tensor.dtype))
        tensors |= dict.fromkeys(tensor.names, arrays.convert(zeros, framework))
    return tensors


def writable(given: Mapping[str, Any]) -> dict[str, Any]:
    """Plain tensors in the same memory. It raises if any could not be written."""
    if not isinstance(given, Mapping):
        why = f"weights must be a mapping, such as a state_dict(), not {type(given).__name__}"
        raise gw.InputError(why)
    tensors = {}
    for name, tensor in given.items():
        if given[name] is not tensor:
            raise gw.InputError("the mapping makes a new tensor on each look-up").at(name)
        if is_dtensor(tensor) and all(place.is_replicate() for place in tensor.placements):
            tensor = tensor.detach().to_local()
        if not arrays.is_plain(tensor):
            why = "only an array, or a whole and dense torch tensor with memory, can be written"
            raise gw.InputError(why).at(name)
        tensor = tensors[name] = arrays.as_plain(tensor)
        if arrays.is_torch(tensor):
            fixed = tensor.is_conj() or tensor.is_neg()
        else:
            fixed = not tensor.flags.writeable
        steps = zip(tensor.shape, arrays.strides(tensor), strict=True)
        if 0 not in tensor.shape and (fixed or any(n > 1 and not step for n, step in steps)):
            raise gw.InputError("the tensor is read-only, or overlaps itself").at(name)
    return tensors


def _matched(tensor: Tensor, name: str, value: Any) -> Any:
    dtype, shape = arrays.dtype_name(value), tuple(value.shape)
    if (dtype, shape) != (tensor.dtype, tensor.shape):
        why = f"the revision has {tensor.dtype} {tensor.shape}, and the weights {dtype} {shape}"
        raise _mismatch(why, name)
    return value


def _mismatch(why: str, name: str) -> gw.MismatchError:
    return gw.MismatchError(why).at(name)
