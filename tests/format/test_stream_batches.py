"""Streams that are written together have the bytes that each has alone, and read back."""

import numpy as np
from samples import each

from gradwire.format.coders.rans import Contexts
from gradwire.format.coders.streams import BatchContexts, read_stream, write_stream, write_streams
from gradwire.format.wire.fields import Cursor
from gradwire.format.wire.limits import DEFAULT_LIMITS


def random_stream(rng, dtype):
    rows, columns = (int(np.exp(rng.uniform(-0.3, 4.5))) for _ in range(2))
    symbols = rng.exponential(np.exp(rng.uniform(-4, 12)), rows * columns)
    symbols = (symbols % np.iinfo(dtype).max).astype(dtype)
    if rng.random() < 0.5 or not symbols.size:
        return symbols, None
    classes = (rng.integers(0, 12, count, np.uint8) for count in (rows, columns))
    return symbols, Contexts(*classes, int(rng.integers(1, 33)), int(rng.integers(4)))


def joined(arrays):
    return np.concatenate(arrays), np.cumsum([array.size for array in arrays])


@each("coder", ["auto", "none", "rice", "rans", "deflate"])
@each("dtype", [np.uint8, np.uint16, np.uint32])
@each("decaying", [False, True])
def test_streams_are_the_same_together_as_alone(coder, dtype, decaying):
    rng = np.random.default_rng(0)
    streams, contexts = zip(*(random_stream(rng, dtype) for _ in range(60)), strict=True)
    none = Contexts(np.empty(0, np.uint8), np.empty(0, np.uint8), 1, 0)
    rows, columns, tables, floors = zip(*(one or none for one in contexts), strict=True)
    batch = BatchContexts(*joined(rows), *joined(columns), np.array(tables), np.array(floors))
    for together, own in (batch, contexts), (None, [None] * len(streams)):
        written = write_streams(*joined(streams), 32, coder, decaying=decaying, contexts=together)
        for data, symbols, its_contexts in zip(written, streams, own, strict=True):
            if not symbols.size:
                assert data == b""
                continue
            alone = write_stream(symbols, 32, coder, decaying=decaying, contexts=its_contexts)
            assert data == b"".join(alone)
            cursor = Cursor(memoryview(data), 0, DEFAULT_LIMITS)
            assert np.array_equal(read_stream(cursor, symbols.size, 32).symbols(), symbols)
            cursor.finish()
