"""What hostile messages cost, under a 1 GiB cap on address space: python -m benchmarks.hostile.

Times are CPU times on one thread. It exits with 1 if a refusal is late or a cost is not linear.
"""

import os

# BLAS reserves address space for each core, which has nothing to do with decoding.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import resource
import sys
import time
from collections.abc import Callable
from functools import partial

import gradwire as gw
from gradwire.format.parser import Parser
from gradwire.format.wire.fields import Cursor

from .hostile_messages import ACCEPTED, PATCHES, REFUSED, SALVAGED

ADDRESS_SPACE = 1 << 30
LATE_SECONDS = 0.1
SCALE = 4
# Quadratic cost would grow 16 times.
MOST_GROWTH = 2 * SCALE


def seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(2):
        began = time.process_time()
        call()
        times.append(time.process_time() - began)
    return min(times)


def refusal(data: bytes, dense: bool) -> tuple[gw.DecodeError, float, float]:
    """The error, and the seconds to it from the start of the offending record and of the call."""
    starts = {}

    def take(parser: Parser, kind: int, cursor: Cursor, offset: int) -> object:
        # A record that is not intact is never taken, so the clock starts at the one before it.
        if offset <= offending:
            starts["record"] = time.process_time()
        return read(parser, kind, cursor, offset)

    def attempt() -> tuple[gw.DecodeError, float]:
        starts["call"] = starts["record"] = time.process_time()
        try:
            gw.decode(data, dense=dense, threads=1)
        except gw.DecodeError as error:
            return error.with_traceback(None), time.process_time()
        raise AssertionError("a hostile message was accepted")

    error, ended = attempt()
    whole, at, offending = ended - starts["call"], 6, 6
    while at <= error.offset:
        offending = at
        at += 12 + int.from_bytes(data[at + 8 : at + 11], "little")
        if at == error.offset:
            break
    read = Parser.take
    Parser.take = take
    try:
        ended = attempt()[1]
    finally:
        Parser.take = read
    return error, ended - starts["record"], whole


def refusals() -> bool:
    print("| refused message | bytes | refusal | ms from the offending record | ms in all |")
    print("|---|--:|---|--:|--:|")
    slowest = 0.0
    for name, (build, dense) in REFUSED.items():
        data = build()
        error, late, whole = refusal(data, dense)
        reason = error.refusal or "out of memory"
        print(f"| {name} | {len(data):,} | {reason} | {1e3 * late:.2f} | {1e3 * whole:.2f} |")
        slowest = max(slowest, late)
    return slowest < LATE_SECONDS


def growth(name: str, build: Callable[[int], bytes], read: Callable[[bytes], object]) -> bool:
    small, large = build(1), build(SCALE)
    times = [seconds(partial(read, data)) for data in (small, large)]
    sizes = f"{len(small):,} | {len(large):,}"
    ratio = times[1] / times[0]
    print(f"| {name} | {sizes} | {1e3 * times[0]:.0f} | {1e3 * times[1]:.0f} | {ratio:.1f} |")
    return ratio < MOST_GROWTH


def patch_growth(name: str, build: Callable[[int], tuple[bytes, object]]) -> bool:
    built = {scale: build(scale) for scale in (1, SCALE)}
    bases = dict(built.values())
    return growth(
        name,
        lambda scale: built[scale][0],
        lambda data: gw.decode(data, base=bases[data], threads=1),
    )


def main() -> int:
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    passed = [refusals()]
    columns = f"| bytes | bytes at {SCALE}x | ms | ms at {SCALE}x | growth |\n|---|" + "--:|" * 5
    print(f"\n| accepted message {columns}")
    for name, (build, dense) in ACCEPTED.items():
        passed.append(growth(name, build, partial(gw.decode, dense=dense, threads=1)))
    print(f"\n| accepted patch {columns}")
    passed += [patch_growth(name, build) for name, build in PATCHES.items()]
    print(f"\n| salvaged input {columns}")
    passed += [growth(name, build, gw.salvage) for name, build in SALVAGED.items()]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
