"""Reading a stream under any coder, and writing one under the coder asked for or the smallest."""

from collections.abc import Iterator
from itertools import pairwise
from operator import sub
from typing import NamedTuple

import numpy as np

from ..._kernels import NOTHING, native
from ...tensors.dtypes import I64, U8, U32, Array, Buffer
from ..wire.fields import Cursor, Fields
from ..wire.refusals import refuse
from .byte_coded import NAMES, PLUG_IN, ByteCoded, parse_byte_coded, write_byte_coded
from .packed import NONE, Packed, packed_size
from .rans import MAX_TABLES, NO_CONTEXTS, RANS, RANS_WITH_CONTEXTS, Contexts, Rans, parse_rans
from .rice import RICE, Rice, parse_rice
from .stored import Stored, symbols_of

AUTO = "auto"

_STORED: dict[int, type[Packed | Rice | Rans]] = {NONE: Packed, RICE: Rice, RANS: Rans}

# The coders that the kernels write.
_IN_KERNELS = {
    AUTO: native.CODER_SMALLEST,
    "none": native.CODER_NONE,
    "rice": native.CODER_RICE,
    "rans": native.CODER_RANS,
}


class BatchContexts(NamedTuple):
    """The `Contexts` of each stream of a batch. A stream without them has no classes, and 1 table.

    Classes are flat uint8 with int64 ends; `tables` and `floors` have an integer for each stream.
    """

    row_classes: Array
    row_ends: Array
    column_classes: Array
    column_ends: Array
    tables: Array
    floors: Array


_NO_BATCH_CONTEXTS = BatchContexts(*(NOTHING,) * 6)


def parse_stream(cursor: Cursor, count: int, widest: int, nested: bool = False) -> Fields:
    coder = cursor.u8("coder")
    if coder > RANS_WITH_CONTEXTS and coder not in NAMES and coder != PLUG_IN:
        raise cursor.unassigned("coder", "coder", coder)
    width = cursor.u8("width")
    if width > widest:
        raise refuse("width", f"a stream has a width of {width}, where at most {widest} is allowed")
    if coder == NONE:
        return NONE, width, cursor.skip(packed_size(count, width), "packed symbols"), cursor.at
    if coder == RANS:
        return (RANS, width) + parse_rans(cursor, width)
    if coder == RICE:
        return parse_rice(cursor, width)
    if coder != RANS_WITH_CONTEXTS:
        return parse_byte_coded(cursor, width, coder)
    if nested:
        raise refuse("contexts", "the classes of a stream have contexts of their own")
    return (coder, width) + _parse_contexts(cursor, count) + parse_rans(cursor, width)


def _parse_contexts(cursor: Cursor, count: int) -> Fields:
    columns = cursor.varint("context columns")
    if not columns or count % columns:
        raise refuse("contexts", f"{count} symbols do not make rows of {columns}")
    tables = cursor.u8("tables")
    if not 1 <= tables <= MAX_TABLES:
        raise refuse("contexts", f"a stream has {tables} tables, not 1 to {MAX_TABLES}")
    floor = cursor.u8("floor")
    row_classes = parse_stream(cursor, count // columns, 8, nested=True)
    return (columns, tables, floor) + row_classes + parse_stream(cursor, columns, 8, nested=True)


def load_stream(fields: Iterator[int], body: memoryview, count: int) -> Stored:
    coder, width = next(fields), next(fields)
    if coder in _STORED:
        return _STORED[coder](fields, body, count, width)
    if coder != RANS_WITH_CONTEXTS:
        return ByteCoded(fields, body, count, width, coder)
    columns, tables, floor = next(fields), next(fields), next(fields)
    classes = load_stream(fields, body, count // columns), load_stream(fields, body, columns)
    return Rans(fields, body, count, width, Contexts(*classes, tables, floor))


def read_stream(cursor: Cursor, count: int, widest: int) -> Stored:
    return load_stream(iter(parse_stream(cursor, count, widest)), cursor.body, count)


def write_stream(
    symbols: Array,
    widest: int,
    coder: str = AUTO,
    *,
    decaying: bool = False,
    width: int | None = None,
    contexts: Contexts | None = None,
    prefer_speed: bool = False,
) -> list[Buffer]:
    """`decaying` says that small symbols are the common ones. `width` spares a pass, if known.
    `prefer_speed` says that the stream is a small part of its block, so its size matters less."""
    if (id := _IN_KERNELS.get(coder)) is None:
        # A byte coder finds nothing in symbols that straddle bytes.
        width = native.symbol_width(symbols) if width is None else width
        whole = max(8, 1 << (max(width, 1) - 1).bit_length())
        return write_byte_coded(symbols, min(whole, widest), coder)
    rows, columns, tables, floor = contexts or NO_CONTEXTS
    rows, columns, count = symbols_of(rows), symbols_of(columns), symbols.size
    bound = native.write_streams_bound(
        id, 1, tables, count, symbols.itemsize, rows.size + columns.size
    )
    out = np.empty(bound + bound % 2, U8)
    scratch = np.empty(native.write_stream_scratch(count, tables), U32)
    options = id, native.FIND_WIDTH if width is None else width, decaying, prefer_speed
    head, tail, verbatim = native.write_stream(
        symbols, *options, rows, columns, tables, floor, scratch, out
    )
    if verbatim:
        return [out[:head].tobytes(), symbols.view(U8)]
    parts: list[Buffer] = [out[:head], out[tail:]]
    # A short stream must not keep the whole buffer alive.
    return [b"".join(parts)] if 4 * (head + out.size - tail) < out.size else parts


def write_streams(
    symbols: Array,
    ends: Array,
    widest: int,
    coder: str = AUTO,
    *,
    decaying: bool = False,
    width: int | None = None,
    contexts: BatchContexts | None = None,
    prefer_speed: bool = False,
) -> list[bytes]:
    """What `write_stream` gives for each part of `symbols`, and no bytes for an empty one."""
    if (id := _IN_KERNELS.get(coder)) is None:
        return [
            b"".join(write_stream(symbols[start:end], widest, coder, width=width))
            if end > start
            else b""
            for start, end in pairwise([0, *ends.tolist()])
        ]
    rows, row_ends, columns, column_ends, tables, floors = contexts or _NO_BATCH_CONTEXTS
    all_tables, most_tables = (sum(tables.tolist()), MAX_TABLES) if contexts else (ends.size, 1)
    bound = native.write_streams_bound(
        id, ends.size, all_tables, symbols.size, symbols.itemsize, rows.size + columns.size
    )
    out, out_ends = np.empty(bound, U8), np.empty(ends.size, I64)
    # Lists are quicker than NumPy for the few streams of a large tensor.
    listed = ends.tolist()
    longest = max(map(sub, listed, [0, *listed]), default=0)
    scratch = np.empty(native.write_stream_scratch(longest, most_tables), U32)
    options = id, native.FIND_WIDTH if width is None else width, decaying, prefer_speed
    if contexts:
        tables, floors = tables.astype(U8), floors.astype(U8)
    classes = rows, row_ends, columns, column_ends, tables, floors
    native.write_streams(symbols, ends, *options, *classes, scratch, out, out_ends)
    data = out.data
    return [data[start:end].tobytes() for start, end in pairwise([0, *out_ends.tolist()])]
