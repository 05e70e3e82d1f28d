"""`Changes`: some elements of a tensor that get other bits, from a segment or from a comparison."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._kernels import NOTHING, native
from ..tensors.device import DeviceElements, Elements
from ..tensors.dtypes import I64, U8, U32, U64, Array, nonzero_bits
from .checks import total_of

# A comparison lists the changes of so many elements at a time.
_WINDOW = 1 << 18


class Changes(NamedTuple):
    """The elements at the ascending `offsets` from `start`, or if those are None at every position
    from there, go from `old` to `new`. `old` is None where it is not known, or not kept."""

    start: int
    offsets: Array | None
    old: Array | None
    new: Array

    @property
    def where(self) -> slice | Array:
        if self.offsets is None:
            return slice(self.start, self.start + self.new.size)
        return np.add(self.offsets, self.start, dtype=I64)

    def gain(self, origin: int) -> int:
        """What they add to the total of the part that begins at position `origin`."""
        start, offsets, old, new = self
        assert old is not None
        if offsets is None:
            return total_of(new, 0, new.size, origin - start) - total_of(
                old, 0, old.size, origin - start
            )
        assert start == origin
        if new.itemsize > 8:
            halves = (2 * offsets[:, None] + np.arange(2, dtype=U32)).ravel()
            return native.check_change(halves, old.view(U64), new.view(U64))
        return native.check_change(offsets, old, new)


def joined(pieces: Sequence[Changes]) -> Changes:
    """Of pieces that a comparison gave."""
    if len(pieces) == 1:
        return pieces[0]
    offsets, old, new = map(np.concatenate, list(zip(*pieces, strict=True))[1:])
    return Changes(pieces[0].start, offsets, old, new)


class Comparison:
    """Of a tensor with its base, from position `start` to `end`, in one pass over both.

    It gives where each window ends, and its changes, with offsets from `start`. By then `total` has
    the base's for a check, and `keys` the key of each of its elements, if those were asked for.
    """

    def __init__(
        self, base: Elements, changed: Elements, start: int, end: int, with_keys: bool = False
    ) -> None:
        self._base, self._changed, self._start, self._end = base, changed, start, end
        self.total, self.keys = 0, np.empty(end - start if with_keys else 0, U8)

    def __iter__(self) -> Iterator[tuple[int, Changes]]:
        base, changed, start, end = self._base, self._changed, self._start, self._end
        windows = [(at, min(at + _WINDOW, end)) for at in range(start, end, _WINDOW)]
        if isinstance(base, DeviceElements) and isinstance(changed, DeviceElements):
            offsets, old, new = self._on_device(base, changed)
        elif base.itemsize > 8:
            offsets, old, new = self._in_numpy(base[start:end], changed[start:end])
        else:
            yield from self._in_kernel(windows)
            return
        for window in windows:
            own = slice(*offsets.searchsorted(np.subtract(window, start).astype(U32)))
            yield window[1], Changes(start, offsets[own], old[own], new[own])

    def _in_kernel(self, windows: list[tuple[int, int]]) -> Iterator[tuple[int, Changes]]:
        start, room, dtype = self._start, min(self._end - self._start, _WINDOW), self._base.dtype
        lists = np.empty(room, U32), np.empty(room, dtype), np.empty(room, dtype)
        for at, end in windows:
            keys = self.keys[at - start : end - start] if self.keys.size else NOTHING
            count, total = native.compare(
                self._base[at:end], self._changed[at:end], at - start, keys, *lists
            )
            self.total += total
            yield end, Changes(start, *[one[:count].copy() for one in lists])

    def _in_numpy(self, base: Array, changed: Array) -> tuple[Array, Array, Array]:
        self.total = total_of(base, 0, base.size, 0)
        offsets = np.flatnonzero(nonzero_bits((base.view(U8) ^ changed.view(U8)).view(base.dtype)))
        return offsets.astype(U32), base[offsets], changed[offsets]

    def _on_device(
        self, base: DeviceElements, changed: DeviceElements
    ) -> tuple[Array, Array, Array]:
        start, end, torch = self._start, self._end, base.torch
        self.total = total_of(base, start, end, start)
        old, new = base.bits[start:end], changed.bits[start:end]
        if self.keys.size:
            keys = old << 1 if base.itemsize == 1 else old >> 8 * base.itemsize - 9
            torch.from_numpy(self.keys).copy_(keys.to(torch.uint8))
        offsets = (old != new).nonzero().view(-1)
        listed = offsets.int().cpu().numpy().view(U32)
        return listed, base.to_host(old[offsets]), base.to_host(new[offsets])
