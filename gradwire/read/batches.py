"""Decoding the tensors of a whole message, the small ones many to a kernel call.

The kernel takes the parser's fields as they are, and builds a batch of tensors in one buffer, from
which each is copied. Any tensor that it does not build goes to a `TensorDecoder`, as large ones do.
So that is the one place where a fault in values gets its name, and a new id of the format works
before the kernel knows it.
"""

import struct
from collections.abc import Iterator

import numpy as np

from .._kernels import NOTHING, native
from ..format.parser import StoredTensor
from ..format.wire.refusals import out_of_memory
from ..tensors.dtypes import I64, U64, Array
from .reconstruct import located

# Beyond this, copying a tensor out of its batch costs more than the calls that it saves.
_SMALL_BYTES = 1 << 17
# A batch should still be in the cache when it is copied.
_BATCH_BYTES = 1 << 19
# Scratch follows the batch, up to enough for the most tables that a stream can have.
_LEAST_SCRATCH, _SCRATCH_PER_BYTE, _MOST_SCRATCH = 1 << 13, 6, 1 << 20
_CACHE_LINE = 64
# The widest element that kernels move, and a rank that every NumPy allows.
_MAX_ITEM, _MAX_RANK = 8, 32

# A tensor's positions if it is given as entries, and its values. Both are views of the batch.
Built = tuple[Array | None, Array]


def build_small(
    message: memoryview, tensors: list[StoredTensor], dense: bool
) -> Iterator[tuple[StoredTensor, Built | None]]:
    """Each tensor in order, with its result if a batch holds it. A result is valid only until the
    next is asked for. Unless `dense`, sparse tensors are given as entries."""
    out, scratch, first = NOTHING, NOTHING, 0
    while first < len(tensors):
        fields, places, size = _next_batch(tensors, first, dense)
        batch = tensors[first : first + len(places)]
        first += len(places)
        built = bytearray(len(places) - places.count(None))
        if built:
            if out.nbytes < size:
                out, scratch = _buffers(size if first == len(tensors) else _BATCH_BYTES)
            table = np.frombuffer(struct.pack(f"{len(fields)}Q", *fields), U64)
            native.build_tensors(message, table, scratch, out, built)
        flags = iter(built)
        for tensor, place in zip(batch, places, strict=True):
            header = tensor.header
            if place is None or not next(flags):
                yield tensor, None
            elif dense or not header.sparse:
                yield tensor, (None, np.ndarray(header.shape, header.dtype.numpy, out, place))
            else:
                positions = np.ndarray(tensor.entries, I64, out, place)
                place += positions.nbytes
                yield (
                    tensor,
                    (positions, np.ndarray(tensor.entries, header.dtype.numpy, out, place)),
                )


def copied(tensor: StoredTensor, built: Built) -> Built:
    """The same in memory of its own."""
    positions, values = built
    try:
        return None if positions is None else positions.copy(), values.copy()
    except MemoryError as error:
        raise located(error, tensor) from None


def _buffers(size: int) -> tuple[Array, Array]:
    scratch = min(_LEAST_SCRATCH + _SCRATCH_PER_BYTE * size, _MOST_SCRATCH)
    try:
        return np.empty(size // 8, U64), np.empty(scratch // 8, U64)
    except MemoryError:
        raise out_of_memory() from None


def _next_batch(
    tensors: list[StoredTensor], first: int, dense: bool
) -> tuple[list[int], list[int | None], int]:
    """The kernel's fields, each tensor's place in the batch if it has one, and the bytes used."""
    fields: list[int] = []
    places: list[int | None] = []
    place = 0
    for number in range(first, len(tensors)):
        tensor = tensors[number]
        header = tensor.header
        item, as_entries = header.dtype.size, header.sparse and not dense
        count = tensor.entries if as_entries else header.size
        size = count * (item + 8 * as_entries)
        if (
            size > _SMALL_BYTES
            or header.based
            or header.transform
            or item > _MAX_ITEM
            or len(header.shape) > _MAX_RANK
        ):
            places.append(None)
            continue
        if (end := (place + size + _CACHE_LINE) & -_CACHE_LINE) > _BATCH_BYTES:
            break
        fields += place, header.dtype.id, item, count, as_entries, len(tensor.fields)
        fields += tensor.fields
        places.append(place)
        place = end
    return fields, places, place
