"""Seeds for the kernels: the calls that the package makes while it reads the seed messages."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

import gradwire as gw
from gradwire._kernels import native
from gradwire.read import batches
from gradwire.read.salvage import resync
from tools.bind_kernels import kernels_by_name

from ..seeds import MAX_BYTES, cases
from . import ROLES

_SAME_COUNT = 4
_MOST_SEEDS = 1500


def _serialize(name: str, arguments: tuple[Any, ...]) -> bytes:
    """In the layout that `harness.c` describes."""
    head, contents, first = b"", b"", None
    for role, argument in zip(ROLES[name], arguments, strict=True):
        if role == "i":
            head += (int(argument) % (1 << 64)).to_bytes(8, "little")
            continue
        array = argument if isinstance(argument, np.ndarray) else np.frombuffer(argument, np.uint8)
        form = min(array.itemsize.bit_length() - 1, 3) | _SAME_COUNT * (array.size == first)
        head += bytes([form]) + array.size.to_bytes(3, "little")
        first = array.size if first is None else first
        if role in "mrwfa":
            # A sum that is not added to has not been written yet.
            unwritten = role == "a" and not arguments[-1]
            contents += bytes(array.nbytes) if unwritten else array.tobytes()
    return head + contents


def record() -> dict[str, list[bytes]]:
    """Leaves the kernels wrapped, so it needs a process of its own."""
    calls: dict[str, set[bytes]] = defaultdict(set)
    declared = kernels_by_name()

    def wrapped(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*positional: Any, **named: Any) -> Any:
            arguments = declared[name].in_order(positional, named)
            if len(seed := _serialize(name, arguments)) <= 2 * MAX_BYTES:
                calls[name].add(seed)
            return kernel(*arguments)

        return call

    for name in ROLES:
        setattr(native, name, wrapped(name, getattr(native, name)))
    resync.crc32c = native.crc32c
    # As for a large batch, which has room to decode its streams side by side.
    batches._LEAST_SCRATCH = 1 << 19
    for message, base, _, state in cases():
        with suppress(gw.DecodeError):
            limits = gw.Limits(max_bytes=1 << 20)
            options = {"base": base and gw.decode(base), "limits": limits, "threads": 1}
            options["follows"] = state
            # Only a Decoder calls the single kernels for small tensors.
            gw.Decoder(**options).feed(message)
            gw.decode(message, dense=len(message) % 4 > 0, **options)
            gw.salvage(message[:10] + message[11:], limits=limits)
            gw.Patch(message, **options)
    return {name: sorted(seeds, key=zlib.crc32)[:_MOST_SEEDS] for name, seeds in calls.items()}
