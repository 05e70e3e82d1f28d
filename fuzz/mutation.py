"""Mutating a message so that the change gets past its checksums."""

import random
from collections.abc import Callable

from .forge import ids, repair
from .forge.fields import unsigned, varint
from .forge.records import Record

# libFuzzer's own mutation: the bytes, and the most that it may give back.
Mutate = Callable[[bytes, int], bytes]

_EDGES = [n + step for n in (1, 1 << 7, 1 << 16, 1 << 22, 1 << 24) for step in (-1, 0, 1)]
_EDGES += [(1 << 31), (1 << 32) - 1, 1 << 32, (1 << 63) - 1, 1 << 63, (1 << 64) - 1]


def _split(data: bytes) -> list[Record]:
    found, at = [], 6
    while at + 12 <= len(data):
        length = int.from_bytes(data[at + 8 : at + 11], "little")
        found.append((data[at + 11], data[at + 12 : at + 12 + length]))
        at += 12 + length
    return found


def _mutate_body(body: bytes, rng: random.Random, mutate: Mutate) -> bytes:
    choice, at = rng.random(), rng.randrange(len(body) + 1)
    if choice < 0.1 or not body:
        return body[:at] + varint(rng.choice(_EDGES)) + body[at + 1 :]
    if choice < 0.5:
        # Fields must fill a body exactly, so most valid neighbours have the same length.
        piece = body[at : at + rng.choice((1, 1, 2, 4, 8))] or b"\0"
        return (
            body[:at] + mutate(piece, len(piece)).ljust(len(piece), b"\0") + body[at + len(piece) :]
        )
    return mutate(body, len(body) + 32)


def mutate_message(data: bytes, most: int, seed: int, mutate: Mutate) -> bytes:
    rng = random.Random(seed)
    chain, choice = _split(data), rng.random()
    if choice < 0.1 or not chain:
        damaged = mutate(data, most)
        return (repair(damaged) if rng.random() < 0.5 else damaged)[:most]
    bodies = [n for n, (kind, _) in enumerate(chain) if kind in (ids.TENSOR, ids.SEGMENT)]
    n = rng.choice(bodies) if bodies and choice > 0.25 else rng.randrange(len(chain))
    if choice < 0.13:
        del chain[n]
    elif choice < 0.17:
        chain.insert(rng.randrange(len(chain)), chain[n])
    else:
        chain[n] = chain[n][0], _mutate_body(chain[n][1], rng, mutate)
    framed = (bytes(8) + unsigned([len(body)], 3) + bytes([kind]) + body for kind, body in chain)
    return repair(data[:6] + b"".join(framed))[:most]
