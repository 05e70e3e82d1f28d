"""The checks of a difference's parts. A check is the top half of a total, and totals add up."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .._kernels import native
from ..errors import DecodeError
from ..tensors.device import DeviceElements, Elements, is_on_device
from ..tensors.dtypes import I64, U8, U32, U64, Array
from ..tensors.inputs import read_tensor
from .wire.refusals import refuse

# Parts of 2^24 elements, which cost least in a sparse patch.
LARGEST_ORDER = 7
# The bytes that share an outer weight.
_BLOCK_BYTES = 4096
# A device takes so many bytes at once, in three times as much memory. Smaller parts are not worth
# its calls.
_DEVICE_BYTES, _DEVICE_PART = 1 << 24, 1 << 15


def part_size(order: int) -> int:
    return 8 << 3 * order


class Checks(NamedTuple):
    """A u32 for each part of the base; and in a patch, for each part of the result."""

    order: int
    base: bytes
    result: bytes | None = None

    @property
    def part_size(self) -> int:
        return part_size(self.order)

    def of_part(self, number: int) -> tuple[bytes, bytes | None]:
        own = slice(4 * number, 4 * number + 4)
        return self.base[own], self.result and self.result[own]

    def check_base(self, base: Elements, start: int = 0, end: int | None = None) -> None:
        """For the whole parts from position `start` to `end`."""
        if (number := self._first_other(self.base, base, start, end)) is not None:
            raise self.wrong_base(number)

    def check_result(self, result: Elements) -> None:
        if self.result and (number := self._first_other(self.result, result)) is not None:
            raise wrong_result(number)

    def wrong_base(self, number: int) -> DecodeError:
        where = f"in the {self.part_size} elements from {number * self.part_size} on"
        why = "the message was made from another base, which differs from this one"
        return refuse("base-check", f"{why} {where if len(self.base) > 4 else 'in this tensor'}")

    def _first_other(
        self, stated: bytes, elements: Elements, start: int = 0, end: int | None = None
    ) -> int | None:
        found, first = checks_of(elements, self.part_size, start, end), start // self.part_size
        if found == (stated := stated[4 * first : 4 * first + len(found)]):
            return None
        return first + int((np.frombuffer(found, U32) != np.frombuffer(stated, U32)).argmax())


def wrong_result(number: int) -> DecodeError:
    return refuse(
        "result-check", f"part {number} of a patch does not give the result that it states"
    )


def check_of(total: int) -> bytes:
    return (total >> 32 & 0xFFFFFFFF).to_bytes(4, "little")


def checks_of(elements: Elements, part: int, start: int = 0, end: int | None = None) -> bytes:
    end = elements.size if end is None else end
    if isinstance(elements, DeviceElements) and part >= _DEVICE_PART:
        starts = range(start, end, part)
        return b"".join(check_of(total_of(elements, at, min(at + part, end), at)) for at in starts)
    checks = np.empty(-((start - end) // part), U32)
    native.check_parts(elements[start:end].view(U8), part * elements.itemsize, checks)
    return checks.tobytes()


def total_of(elements: Elements, start: int, end: int, origin: int) -> int:
    """Of the elements from `start` to `end`, in the part that begins at position `origin`."""
    at = (start - origin) * elements.itemsize
    if not isinstance(elements, DeviceElements):
        return native.check_total(elements[start:end].view(U8), at)
    if start == end:
        return 0
    data = elements.bits[start:end].view(elements.torch.uint8)
    pieces = range(0, len(data), _DEVICE_BYTES)
    return int(sum(_device_total(elements.torch, data[n:][:_DEVICE_BYTES], at + n) for n in pieces))


def _device_total(torch: Any, data: Any, at: int) -> Any:
    """In int64, whose products and sums wrap as the spec's do."""
    first, lead = divmod(at, _BLOCK_BYTES)
    blocks = torch.cat(
        [data.new_zeros(lead), data, data.new_zeros(-(at + len(data)) % _BLOCK_BYTES)]
    )
    words = blocks.view(torch.int32).view(-1, _BLOCK_BYTES // 4).long().bitwise_and_(0xFFFFFFFF)
    outer = _mix(_BLOCK_BYTES // 4 + first, len(words)) | 1
    inner, outer = (torch.tensor(one.view(I64), device=data.device) for one in (_inner(), outer))
    return words.mul_(inner).sum(1).mul_(outer).sum()


@cache
def _inner() -> Array:
    return _mix(0, _BLOCK_BYTES // 4) >> 32 | 1


def _mix(first: int, count: int) -> Array:
    z = np.arange(first + 1, first + 1 + count, dtype=U64) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return np.asarray(z ^ z >> 31)


def checksum(tensor: Any) -> int:
    """The format's 32-bit check of all of a tensor's bytes, taken on the tensor's own device.

    It tells whether two tensors of one dtype and shape differ by accident, at memory speed.
    """
    flat = DeviceElements(tensor) if is_on_device(tensor) else read_tensor(None, tensor).dense()
    return int.from_bytes(check_of(total_of(flat, 0, flat.size, 0)), "little")
