"""Mutating a message so that the change gets past its checksums and checks."""

import random
from collections.abc import Callable

from .forge import ids, repair
from .forge.fields import varint
from .forge.reading import declarations, split
from .forge.records import Record
from .forge.repairing import rechain
from .rechecking import recheck

# libFuzzer's own mutation: the bytes, and the most that it may give back.
Mutate = Callable[[bytes, int], bytes]

_EDGES = [n + step for n in (1, 1 << 7, 1 << 16, 1 << 22, 1 << 24) for step in (-1, 0, 1)]
_EDGES += [(1 << 31), (1 << 32) - 1, 1 << 32, (1 << 63) - 1, 1 << 63, (1 << 64) - 1]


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
    chain, choice = split(data), rng.random()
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
        kind, body = chain[n]
        # Checks can fill most of a body, and a change to them would only be repaired.
        kept = _past_checks(chain, n) if rng.random() < 0.6 else 0
        chain[n] = kind, body[:kept] + _mutate_body(body[kept:], rng, mutate)
    mutant = rechain(data[:6], chain)
    return (recheck(mutant) if rng.random() < 0.9 else mutant)[:most]


def _past_checks(chain: list[Record], record: int) -> int:
    for tensor in declarations(chain):
        if tensor.record == record and tensor.base_checks and not tensor.tied:
            return tensor.checks_at + len(tensor.base_checks) * (1 + tensor.patch)
    return 0
