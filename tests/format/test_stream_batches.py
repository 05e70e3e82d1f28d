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


@each("coder", ["auto", "rice", "rans"])
@each("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
@each("decaying", [False, True])
def test_streams_that_no_coder_shrinks_have_room(coder, dtype, decaying):
    rng, most = np.random.default_rng(0), np.iinfo(dtype).max
    streams = [
        rng.integers(most, size=n, dtype=dtype, endpoint=True) for n in (1, 256, 511, 40_000)
    ]
    # Half are small, so that the others take a Rice code's escape.
    streams += [one * (rng.random(one.size) < 0.5) for one in streams]
    written = write_streams(*joined(streams), 64, coder, decaying=decaying)
    for data, symbols in zip(written, streams, strict=True):
        cursor = Cursor(memoryview(data), 0, DEFAULT_LIMITS)
        assert np.array_equal(read_stream(cursor, symbols.size, 64).symbols(), symbols)
