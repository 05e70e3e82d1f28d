"""Salvage: any bytes get a full account, and damage to a valid message gives no wrong value."""

import random
import zlib

import numpy as np

import gradwire as gw

from ..decoders import keyed
from ..seeds import messages as seeds
from .common import arguments_for, attempt, bits, prepare, refused

__all__ = ["check", "prepare", "seeds"]

# The most that an end record takes in a message as short as these.
_END_BYTES = 16


def assert_truthful(found: gw.Salvaged, truth: dict[object, np.ndarray]) -> None:
    def true(key: object) -> np.ndarray:
        # Without the preamble, a tensor with the empty name is known only by its number.
        return truth[key] if key in truth or found.structure else truth[""]

    assert bits(found.intact) == bits({key: true(key) for key in found.intact})
    for key, part in found.partial.items():
        expected = np.zeros(part.values.size, part.values.dtype)
        for proven in part.ranges:
            expected[proven.start : proven.stop] = true(key).ravel()[proven.start : proven.stop]
        assert part.values.tobytes() == expected.tobytes()
    assert found.count in (None, len(truth))
    assert_accounted(found)


def assert_accounted(found: gw.Salvaged) -> None:
    lost = sum(len(run.numbers) for run in found.lost_tensors)
    assert found.count in (None, len(found.intact) + len(found.partial) + lost)
    edges = [edge for gap in found.lost_bytes for edge in (gap.found.start, gap.found.stop)]
    assert edges == sorted(edges)


def _damage(data: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.choice((1, 1, 2, 3))):
        at = rng.randrange(len(data) + 1)
        gone = rng.choice((0, 0, 1, 1, rng.randrange(80), len(data)))
        added = rng.choice((0, 1, min(gone, 80), rng.randrange(400)))
        data = data[:at] + rng.randbytes(added) + data[at + gone :]
    return data


def check(data: bytes) -> None:
    options = arguments_for(data)
    decoded, found = attempt(gw.decode, data, **options), attempt(gw.salvage, data, **options)
    if refused(found):
        assert isinstance(found, gw.UnsupportedError) and refused(decoded)
        return
    assert_accounted(found)
    if refused(decoded):
        return
    assert found.all_tensors_intact and not found.lost_bytes
    assert bits(found.intact) == bits(decoded)
    rng = random.Random(zlib.crc32(data))
    for _ in range(3):
        damaged = _damage(data, rng)
        # Only the outer end record is sure to tell a stored message from the outer one.
        if damaged[-_END_BYTES:] == data[-_END_BYTES:] or data.count(data[:4]) == 1:
            assert_truthful(gw.salvage(damaged, **options), keyed(decoded))
