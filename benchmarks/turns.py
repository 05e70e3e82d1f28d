"""Times two calls turn about, each in a process of its own, so that they may be of two builds."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import gradwire as gw
from benchmarks.corpus import cached_path

Operation = Literal["encode", "Encoder", "decode"]

_WORKER = Path(__file__).with_name("worker.py")
# Decoding is so short that a turn's first call mostly refills the processor's caches.
_CALLS_A_TURN = {"encode": 1, "Encoder": 1, "decode": 4}


class Call(NamedTuple):
    """What to time. `python` is another build's interpreter, or None for this process's build.

    "Encoder" is one more step of a warm `Encoder` with error feedback, given the same set each
    step. "decode" reads a message that the same build wrote.
    """

    set_name: str
    codec: str
    operation: Operation
    simd: str = gw.simd_level()
    threads: int = 1
    python: str | None = None


def time_in_turns(first: Call, second: Call, rounds: int) -> tuple[list[float], list[float]]:
    """Return the seconds of every call of each. A round goes first, second, second, first."""
    times: tuple[list[float], list[float]] = [], []
    with _worker(first) as time_first, _worker(second) as time_second:
        timers = time_first, time_second
        for side in (0, 1, 1, 0) * rounds:
            times[side].extend(timers[side]() for _ in range(_CALLS_A_TURN[first.operation]))
    return times


@contextmanager
def _worker(call: Call) -> Iterator[Callable[[], float]]:
    # -I hides PYTHONPATH, and so this process's gradwire, from the other build.
    python = [call.python, "-I"] if call.python else [sys.executable, "-P"]
    arguments = [cached_path(call.set_name), call.codec, call.operation, str(call.threads)]
    variables = {"GRADWIRE_SIMD": call.simd, "PYTHONPATH": str(Path(gw.__file__).parents[1])}
    with subprocess.Popen(
        [*python, _WORKER, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | variables,
        text=True,
    ) as process:

        def answer() -> str:
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"the worker for {call} ended with status {process.wait()}")
            return line

        def time_once() -> float:
            print(file=process.stdin, flush=True)
            return float(answer())

        answer()
        yield time_once
