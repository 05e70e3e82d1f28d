"""`Decoder` and `Reader`: however the bytes arrive, the result is that of `decode`."""

import copy
import io
import random
import tempfile
import zlib
from typing import Any

import gradwire as gw

from ..decoders import keyed
from ..seeds import messages as seeds
from .common import arguments_for, attempt, bits, prepare, refused

__all__ = ["check", "prepare", "seeds"]


def feed(data: bytes, rng: random.Random, **options: Any) -> dict[Any, Any]:
    decoder, found, at = gw.Decoder(**options), {}, 0
    try:
        while at < len(data):
            size = rng.choice((1, 5, 12, 100, len(data), max(decoder.needed, 1)))
            found |= decoder.feed(data[at : at + size])
            at += size
            if rng.random() < 0.02:
                decoder = copy.copy(decoder)
        decoder.close()
    except gw.DecodeError as error:
        assert attempt(decoder.feed, b"") is error and not decoder.done
        raise
    assert decoder.done and not decoder.needed
    return found


def _read(data: bytes, rng: random.Random, **options: Any) -> Any:
    if rng.random() < 0.05:
        with tempfile.NamedTemporaryFile() as file:
            file.write(data)
            file.flush()
            return gw.load(file.name, **options)
    stream = io.BytesIO(data)
    with gw.Reader(stream, **options) as reader:
        if rng.random() < 0.5:
            assert reader.at_end() == (not data)
            attempt(lambda: reader.metadata)
        assert reader.structure in ("tensor", "list", "mapping")
        found = dict(reader) if rng.random() < 0.3 else reader.read()
    if stream.read(1):
        raise gw.CorruptError("bytes follow the message")
    return found


def check(data: bytes) -> None:
    rng = random.Random(zlib.crc32(data))
    options = {**arguments_for(data), "dense": rng.random() < 0.7}
    decoded = attempt(gw.decode, data, **options)
    outcomes = [attempt(way, data, rng, **options) for way in (feed, _read)]
    assert all(refused(outcome) == refused(decoded) for outcome in outcomes)
    # Entries may describe more than can be made dense.
    if refused(decoded) or refused(attempt(gw.verify, data, **{**options, "dense": True})):
        return
    expected = bits(decoded)
    assert all(bits(outcome) == expected for outcome in outcomes)
    names = [key for key in expected if rng.random() < 0.5]
    like = decoded if rng.random() < 0.5 else None
    chosen = feed(data, rng, names=names, like=like, **options)
    assert bits(chosen) == {key: expected[key] for key in names}
    if options["dense"]:
        out = copy.deepcopy(decoded)
        for key in names:
            keyed(out)[key].reshape(-1).view("u1")[:] = 0
        assert bits(gw.load(io.BytesIO(data), names=names, out=out, **options)) == expected
