"""A message's version reaches every writer and reader."""

import io

import numpy as np
import pytest
from samples import assert_same, each

import gradwire as gw
from fuzz.forge import blocks, ids, tensors
from fuzz.forge import records as forged
from gradwire.format.wire import records

TENSORS = {name: np.arange(4, dtype=np.float32) + n for n, name in enumerate("abc")}


def saved(version):
    stream = io.BytesIO()
    gw.save(stream, TENSORS, version=version)
    return stream.getvalue()


WRITERS = {
    "encode": lambda version: gw.encode(TENSORS, version=version),
    "Encoder": lambda version: gw.Encoder("lossless").encode(TENSORS, version=version),
    "save": saved,
}


@each("writer", WRITERS)
@pytest.mark.parametrize(("asked", "written"), [(None, 1), (1, 1), (np.int64(2), 2), (7, 2)])
def test_the_newest_version_that_both_sides_know_is_written_and_read(writer, asked, written):
    data = WRITERS[writer](asked)
    assert data[4] == gw.inspect(data).version == gw.annotate(data)[1].value == written
    found = gw.salvage(data)
    assert not found.lost_bytes
    for back in gw.decode(data), gw.load(io.BytesIO(data)), found.intact:
        assert_same(back, TENSORS)


def test_an_older_reader_refuses_a_newer_message(monkeypatch):
    data = gw.encode(TENSORS, version=2)
    monkeypatch.setattr(records, "NEWEST_VERSION", 1)
    for read in gw.decode, gw.inspect, gw.salvage, gw.Decoder().feed:
        with pytest.raises(gw.UnsupportedError, match="version 2 is not part of format 1"):
            read(data)


def message(version, kind, body):
    chain = forged.Chain(forged.preamble(ids.LIST, version=version))
    chain.add(kind, body)
    return chain.end()


@each("version", [1, 2])
def test_a_refusal_names_the_version_of_the_message(version):
    segment = tensors.segment(blocks.raw(ids.UINT8, b"x"))
    unknown_dtype = message(version, ids.TENSOR, tensors.tensor(99, [1], [ids.REPLACE], segment))
    unknown_record = message(version, 99, b"")
    why = f"99 is not part of format {version};"
    for data in unknown_dtype, unknown_record, forged.preamble(99, version=version):
        for read in gw.decode, gw.inspect, gw.annotate, gw.Decoder().feed:
            with pytest.raises(gw.UnsupportedError, match=why):
                read(data)
    assert why in gw.salvage(unknown_dtype).lost_tensors[0].reason
    with pytest.raises(gw.UnsupportedError, match=why):
        gw.salvage(unknown_record)


@each("version", [1, 2])
def test_salvage_loses_at_most_one_tensor_to_one_byte_in_either_version(version):
    data = gw.encode(TENSORS, version=version)
    for at in range(len(data)):
        found = gw.salvage(data[:at] + bytes([data[at] ^ 3]) + data[at + 1 :])
        assert len(found.intact) >= (3 if at < 6 else 2)
        assert_same(found.intact, {name: TENSORS[name] for name in found.intact})
        (lost,) = found.lost_bytes
        assert at in lost.found and (at < 6 or lost.start >= 6)
