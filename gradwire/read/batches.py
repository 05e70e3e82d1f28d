"""Building the small tensors of a whole message, many to a kernel call.

The kernel takes the parser's fields as they are, and builds a batch of tensors in one buffer, from
which each is copied. Any tensor that it does not build is left to a `TensorDecoder`, as large ones
are. So a fault in values gets its name in one place, and a new id of the format works before the
kernel knows it.
"""

import struct
from collections import deque
from collections.abc import Iterator

import numpy as np

from .._kernels import NOTHING, native
from ..format.parser import StoredTensor
from ..format.segment import COUNT
from ..tensors.dtypes import I64, U64, Array
from .reconstruct import located

# Beyond this, copying a tensor out of its batch costs more than the batch saves.
_SMALL_BYTES = 1 << 18
# A batch should still be in the cache when it is copied.
_BATCH_BYTES = 1 << 20
# Scratch follows the batch, up to enough for a tensor's sum and the most tables of a stream.
_LEAST_SCRATCH, _SCRATCH_PER_BYTE, _MOST_SCRATCH = 1 << 13, 6, 3 << 19
_CACHE_LINE, _POSITION_BYTES = 64, I64.itemsize
# The widest element that kernels move, and a rank that every NumPy allows.
_MAX_ITEM, _MAX_RANK = 8, 32

# One buffer is kept between calls. Freeing it can make the allocator give its pages back, and to
# fault them in again takes longer than a small message takes to decode.
_spare: deque[Array] = deque(maxlen=1)


def build_small(
    message: memoryview, tensors: list[StoredTensor], dense: bool, copy: bool = True
) -> Iterator[tuple[StoredTensor, Array | None, Array | None]]:
    """Each tensor in order, with its positions and its values, which are None if it is not built.

    Only a sparse tensor has positions, and only unless `dense`. Without `copy`, the values of a
    dense tensor are valid only until the next is asked for.
    """
    out, first = _take_spare(), 0
    try:
        while first < len(tensors):
            tensor = tensors[first]
            fields, places, size = _next_batch(tensors, first, dense)
            batch = tensors[first : first + len(places)]
            first += len(places)
            if built := bytearray(len(places) - places.count(None)):
                end = size + min(_LEAST_SCRATCH + _SCRATCH_PER_BYTE * size, _MOST_SCRATCH)
                if out.nbytes < end:
                    out = np.empty(end // 8, U64)
                table = np.frombuffer(struct.pack(f"{len(fields)}Q", *fields), U64)
                scratch = out[size // 8 : end // 8]
                native.build_tensors(message, table, scratch, out[: size // 8], built)
            flags = iter(built)
            for tensor, place in zip(batch, places, strict=True):
                header = tensor.header
                if place is None or not next(flags):
                    yield tensor, None, None
                elif dense or not header.sparse:
                    values = np.ndarray(header.shape, header.dtype.numpy, out, place)
                    yield tensor, None, values.copy() if copy else values
                else:
                    count = tensor.parsed[0][0][COUNT]
                    positions = np.ndarray(count, I64, out, place)
                    values = np.ndarray(count, header.dtype.numpy, out, place + positions.nbytes)
                    yield tensor, positions.copy(), values.copy()
    except MemoryError as error:
        raise located(error, tensor) from None
    _spare.append(out)


def _take_spare() -> Array:
    try:
        return _spare.pop()
    except IndexError:
        return NOTHING


def _next_batch(
    tensors: list[StoredTensor], first: int, dense: bool
) -> tuple[list[int], list[int | None], int]:
    """The kernel's fields, each tensor's place in the batch if it has one, and the bytes used."""
    fields: list[int] = []
    places: list[int | None] = []
    place = 0
    for number in range(first, len(tensors)):
        header, parsed = tensors[number].header, tensors[number].parsed
        item, count = header.dtype.size, header.size
        size = count * item
        if as_entries := not dense and header.sparse:
            count = parsed[0][0][COUNT] if parsed else 0
            size = count * (_POSITION_BYTES + item)
        if (
            size > _SMALL_BYTES
            or (as_entries and len(parsed) != 1)
            or tensors[number].results is not None
            or header.based
            or header.transform
            or item > _MAX_ITEM
            or len(header.shape) > _MAX_RANK
        ):
            places.append(None)
            continue
        if (end := (place + size + _CACHE_LINE) & -_CACHE_LINE) > _BATCH_BYTES:
            break
        fields += place, header.dtype.id, item, count, as_entries, 0
        start = len(fields)
        for own, _ in parsed:
            fields += own
        fields[start - 1] = len(fields) - start
        places.append(place)
        place = end
    return fields, places, place
