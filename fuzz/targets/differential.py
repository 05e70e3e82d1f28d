"""The package, the reference and Rust give the same bits, or all refuse.

A mutant may have several faults, and then the format lets the classes differ.
"""

import zlib
from functools import cache

from gradwire._kernels import LEVELS, use_simd
from spec.reference import answer
from spec.vectors.run import Decoder, compare, request

from ..bases import case_for
from ..decoders import RUST_BINARIES, ask_package, rust_decoder
from ..seeds import messages as seeds
from . import common

__all__ = ["check", "prepare", "seeds"]

# The reference decoder takes about a microsecond for each operation.
_LIMITS = {"max_bytes": 2048}


def prepare() -> None:
    common.prepare(plug_in=False)


@cache
def _rust() -> Decoder | None:
    return rust_decoder(byte_coders=False) if RUST_BINARIES.exists() else None


def check(data: bytes) -> None:
    line = request(*case_for(data)._replace(limits=_LIMITS))
    use_simd(LEVELS[zlib.crc32(data) % len(LEVELS)])
    expected, replies = answer(line), {"package": ask_package(line)}
    if (rust := _rust()) and (reply := rust.ask(line)).get("refusal") != "coder-missing":
        replies["rust"] = reply
    for name, reply in replies.items():
        if "error" not in expected or "error" not in reply:
            fault = compare(expected, reply)
            assert fault is None, f"{name}: {fault}"
