"""Puts vectors to one mutant, in a process with limits on its CPU time and memory."""

import json
import math
import os
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from spec.vectors.run import Reply, Vector, compare

Ask = Callable[[str], Reply]
Start = Callable[[], AbstractContextManager[Ask]]

KILLED, TIMEOUT, UNVIABLE, SURVIVED = "killed", "timeout", "unviable", "survived"
_MEMORY_BYTES = 2**31


def costs(start: Start, vectors: Sequence[Vector]) -> dict[str, float]:
    """Give the seconds that each vector takes in the unchanged decoder, which must pass."""
    seconds = {}
    with start() as ask:
        for vector in vectors:
            began = time.monotonic()
            if fault := compare(vector.expect, ask(vector.request())):
                raise SystemExit(f"the unchanged decoder fails {vector.file}: {fault}")
            seconds[vector.file] = time.monotonic() - began
    return seconds


def judge(start: Start, vectors: Sequence[Vector], seconds: float) -> tuple[str, str]:
    """Give the outcome, and the vector that decided it. `seconds` is the limit of CPU time."""
    limit = math.ceil(seconds)
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_CPU, (limit, limit))
            resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
            for verdict in _verdicts(start, vectors):
                os.write(writing, json.dumps(verdict).encode() + b"\n")
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        outcome, file = json.loads(pipe.readlines()[-1])
    usage = os.wait4(child, 0)[2]
    slow = outcome == KILLED and usage.ru_utime + usage.ru_stime > 0.95 * limit
    return (TIMEOUT if slow else outcome), file


def _verdicts(start: Start, vectors: Sequence[Vector]) -> Iterator[tuple[str, str]]:
    """Before each step, give what holds if the process gets no further."""
    yield UNVIABLE, ""
    with start() as ask:
        for vector in vectors:
            yield KILLED, vector.file
            reply = ask(vector.request())
            # As for a port, only the class of a refusal counts. But the cap on memory must not
            # refuse a message in a limit's place.
            if compare(vector.expect, reply) or reply.get("refusal") == "limit-memory":
                return
    yield SURVIVED, ""
