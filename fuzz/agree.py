"""Put generated valid messages through the package, the reference decoder and the Rust crate."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor

from gradwire._kernels import LEVELS, simd_level, use_simd
from spec.reference import answer
from spec.vectors.run import BYTE_CODERS, DecoderError, Reply, compare, request

from .decoders import NO_CARGO, ask_package, build_rust, rust_decoder
from .generate import generate

# Rust starts a process for each stream under a byte coder, so only these seeds may use one.
_BYTE_CODERS_EVERY = 16
_BATCH = 2000

Ask = Callable[[str], Reply]


def package_at(level: str) -> Ask:
    def ask(line: str) -> Reply:
        before = simd_level()
        use_simd(level)
        try:
            return ask_package(line)
        finally:
            use_simd(before)

    return ask


def disagreements(seeds: range, decoders: Mapping[str, Ask]) -> Iterator[str]:
    """Each way in which a decoder differs from the reference, which must accept every message."""
    for seed in seeds:
        line = request(*generate(seed, BYTE_CODERS if seed % _BYTE_CODERS_EVERY else ()))
        expected = answer(line)
        if "error" in expected:
            yield f"seed {seed}: the reference refuses it as {expected['refusal']}"
        for name, ask in decoders.items():
            try:
                fault = compare(expected, ask(line))
            except DecoderError as error:
                fault = str(error)
            if fault:
                yield f"seed {seed}: {name}: {fault}"


def _batch(seeds: range) -> list[str]:
    with rust_decoder() as rust:
        decoders = {f"package ({level})": package_at(level) for level in LEVELS}
        return list(disagreements(seeds, {**decoders, "rust": rust.ask}))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz.agree", description=__doc__)
    parser.add_argument("count", type=int, help="how many messages")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    if not build_rust():
        parser.error(NO_CARGO)
    seeds = range(arguments.first, arguments.first + arguments.count)
    batches = [seeds[at : at + _BATCH] for at in range(0, len(seeds), _BATCH)]
    began, faults = time.monotonic(), 0
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for found in pool.map(_batch, batches):
            faults += len(found)
            print("".join(f"{line}\n" for line in found), end="", flush=True)
    print(
        f"{len(seeds):,} messages through the reference, Rust and the package "
        f"({', '.join(LEVELS)}): {faults} disagreements, {time.monotonic() - began:.0f} s"
    )
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
