"""`decode` and `verify`, for a message that is in memory whole.

Every checksum and the whole layout are checked first, so nothing is allocated or written for a
message that is damaged, over a limit or not what was expected.
"""

from typing import Any

from ..errors import DecodeError, InputError
from ..format.base import Base, base_elements, check_digest
from ..format.header import ADD
from ..format.parser import Counting, Parser, StoredTensor, as_bytes
from ..format.wire.limits import Limits, limits_or_default
from ..format.wire.records import read_preamble
from ..format.wire.refusals import out_of_memory
from ..tensors.dtypes import Buffer
from ..tensors.expected import Expected
from ..tensors.frameworks import converter_for
from ..tensors.sparse import Sparse
from ..tensors.structure import pack
from ..threads import thread_count
from .batches import build_small
from .out import Destinations
from .reconstruct import TensorDecoder, located


def parse(
    view: memoryview,
    limits: Limits | None,
    counting: Counting,
    expected: Expected | None = None,
    base: Base | None = None,
) -> tuple[int, list[StoredTensor]]:
    limits = limits_or_default(limits, expected is not None)
    parser = Parser(read_preamble(view), limits, counting, expected)
    try:
        tensors = parser.read_all(view)
    except MemoryError:
        raise out_of_memory() from None
    if expected:
        expected.check_complete(parser.keys)
    check_digest(base, parser.digest)
    return parser.structure, tensors


def decode(
    data: Buffer,
    *,
    framework: str = "numpy",
    like: Any = None,
    out: Any = None,
    dense: bool = True,
    base: Any = None,
    limits: Limits | None = None,
    threads: int | None = None,
) -> Any:
    """The tensors of a message, in the structure that was encoded, or a `DecodeError`.

    `like` checks names, shapes and dtypes, and gives results of the same kind and device. `out`
    makes the same check, fills existing tensors and is returned; if a fault in the values is found
    after the checksums and layout have passed, its contents are unspecified. `dense=False` gives a
    `Sparse` for each tensor that is stored sparse. `base` is what the message is a difference from.
    """
    convert, workers = converter_for(framework), thread_count(threads)
    base = None if base is None else Base(base)
    if out is not None:
        if like is not None or not dense:
            raise InputError("out is filled as it is: it takes neither like nor dense=False")
        destinations = Destinations(out)
        view = as_bytes(destinations.apart(data))
        stored = parse(view, limits, "dense", destinations.expected, base)[1]
        destinations.fill(view, stored, base, workers)
        return out
    expected = None if like is None else Expected(like)
    view = as_bytes(data)
    structure, tensors = parse(view, limits, "dense" if dense else "entries", expected, base)
    converters = expected.converters() if expected else {}
    results = {}
    for tensor, positions, values in build_small(view, tensors, dense):
        key = tensor.key
        own = converters[key] if expected else convert
        if values is None:
            results[key] = TensorDecoder(tensor, base, dense, workers).finish(own)
        elif positions is None:
            results[key] = own(values)
        else:
            results[key] = Sparse(own(positions), own(values), tensor.header.shape)
    return pack(structure, results)


def check_values(tensor: StoredTensor) -> None:
    """Decodes the segments read so far, one at a time, and keeps nothing."""
    header = tensor.header
    for segment in tensor.segments():
        try:
            if segment.positions:
                segment.positions.array()
            if header.kinds[segment.layer] == ADD:
                segment.block.check(header.dtype.working)
            else:
                segment.block.elements()
        except (DecodeError, MemoryError) as error:
            raise located(error, tensor, segment.offset) from error.__cause__


def verify(
    data: Buffer,
    *,
    like: Any = None,
    dense: bool = True,
    base: Any = None,
    limits: Limits | None = None,
) -> None:
    """Raises what `decode` would with the same arguments, in memory for one segment."""
    expected = None if like is None else Expected(like)
    base = None if base is None else Base(base)
    counting: Counting = "dense" if dense else "entries"
    for tensor in parse(as_bytes(data), limits, counting, expected, base)[1]:
        if tensor.header.based:
            base_elements(base, tensor.key, tensor.header)
        check_values(tensor)
