"""Times one call of gradwire, again and again, for `benchmarks.turns`.

Another build's interpreter runs this file by its path, so it imports only NumPy and gradwire.
Its arguments are a cached set, a codec, an operation and a number of threads. It writes a line once
it is warm, and then answers each line of input with the seconds that one more call took.
"""

import gc
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import gradwire as gw

_WARM_UP_STEPS = 3


def _warmed_call(path: str, codec: str, operation: str, threads: int) -> Callable[[], object]:
    with np.load(path) as archive:
        tensors = {name: np.ascontiguousarray(x, np.float32) for name, x in archive.items()}
    encode = partial(gw.encode, tensors, codec, seed=0, threads=threads)
    if operation == "Encoder":
        call = partial(gw.Encoder(codec, seed=0, threads=threads).encode, tensors)
    elif operation == "decode":
        call = partial(gw.decode, encode(), threads=threads)
    elif operation == "encode":
        call = encode
    else:
        raise ValueError(f"expected Encoder, decode or encode, found {operation!r}")
    for _ in range(_WARM_UP_STEPS if operation == "Encoder" else 1):
        call()
    return call


def main() -> None:
    path, codec, operation, threads = sys.argv[1:]
    call = _warmed_call(path, codec, operation, int(threads))
    gc.collect()
    gc.freeze()  # So that the collection after each call has little to look through.
    gc.disable()
    print("warm", flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - start
        del result
        gc.collect()
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
