"""Which strided arrays and tensors share memory, with one another or within themselves."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .dtypes import U8, Array
from .identity import address_of
from .structure import Key


class Extent(NamedTuple):
    """A tensor lies between the addresses `start` and `stop`, with its first element at `origin`.

    `device` is empty for the host. `strides` are in bytes, and None if the tensor is contiguous.
    """

    device: str
    start: int
    stop: int
    origin: int
    strides: tuple[int, ...] | None

    def meets(self, other: "Extent") -> bool:
        return self.device == other.device and self.start < other.stop and other.start < self.stop


def _strides(tensor: Any) -> tuple[int, ...]:
    if isinstance(tensor, np.ndarray):
        return tensor.strides
    return tuple(stride * tensor.itemsize for stride in tensor.stride())


def extent_of(tensor: Any) -> Extent:
    if isinstance(tensor, np.ndarray):
        device, origin, contiguous = "", address_of(tensor), tensor.flags.c_contiguous
    else:
        device = "" if tensor.is_cpu else str(tensor.device)
        origin, contiguous = tensor.data_ptr(), tensor.is_contiguous()
    if contiguous:
        return Extent(device, origin, origin + tensor.nbytes, origin, None)
    strides = _strides(tensor)
    reaches = [(length - 1) * stride for length, stride in zip(tensor.shape, strides, strict=True)]
    start = origin + sum(reach for reach in reaches if reach < 0)
    return Extent(device, start, start + sum(map(abs, reaches)) + tensor.itemsize, origin, strides)


def overlaps_itself(tensor: Any) -> bool:
    if 0 in tensor.shape:
        return False
    axes = sorted((abs(s), n) for s, n in zip(_strides(tensor), tensor.shape, strict=True) if n > 1)
    span = tensor.itemsize
    for stride, length in axes:
        if stride < span:
            break
        span += (length - 1) * stride
    else:
        return False
    if axes[0][0] < tensor.itemsize:
        return True
    # Axes that interleave, which only as_strided and its like make, may still miss each other.
    offsets = np.zeros(1, np.int64)
    for stride, length in axes:
        offsets = np.sort(np.add.outer(offsets, stride * np.arange(length)), axis=None)
        if np.diff(offsets).min() < tensor.itemsize:
            return True
    return False


def all_apart(tensors: Iterable[Any]) -> bool:
    """The usual case, quickly: whether contiguous tensors on the host have no byte in common."""
    places = sorted(
        (address_of(x) if isinstance(x, np.ndarray) else x.data_ptr(), x.nbytes) for x in tensors
    )
    return all(start + size <= following for (start, size), (following, _) in pairwise(places))


def overlapping(extents: dict[Key, Extent]) -> list[dict[Key, Extent]]:
    """The groups of two or more whose extents meet. Their elements may yet be distinct."""
    runs: list[dict[Key, Extent]] = []
    device, stop = None, 0
    for key in sorted(extents, key=lambda key: extents[key][:2]):
        extent = extents[key]
        if extent.start == extent.stop:
            continue
        if extent.device == device and extent.start < stop:
            runs[-1][key], stop = extent, max(stop, extent.stop)
        else:
            runs.append({key: extent})
            device, stop = extent.device, extent.stop
    return [run for run in runs if len(run) > 1]


def first_overwritten(group: dict[Key, Extent], values: dict[Key, Array]) -> Key | None:
    """A tensor that would not hold its values once all were written, found in scratch memory."""
    start = min(extent.start for extent in group.values())
    scratch = np.empty(max(extent.stop for extent in group.values()) - start, U8)
    views: dict[Key, Array] = {}
    for key, extent in group.items():
        own = values[key]
        views[key] = np.ndarray(
            own.shape, own.dtype, scratch, extent.origin - start, extent.strides
        )
        views[key][...] = own
    return next((key for key in group if views[key].tobytes() != values[key].tobytes()), None)
