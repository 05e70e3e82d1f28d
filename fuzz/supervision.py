"""Running a libFuzzer process for some CPU time. Linux only.

Nothing here looks at a clock, so a campaign may be niced or stopped without a false hang.
"""

import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# No input takes a second. A process that ignores the request to stop for this long is hung.
_HUNG_SECONDS = 20
# Imports, and one pass over a corpus that has grown for hours.
_STARTUP_SECONDS = 300
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Outcome:
    inputs: int
    cpu_seconds: float
    failed: bool
    guided: bool


def _family(pid: int) -> dict[int, float]:
    """The CPU seconds of a process and of each of its children."""
    seconds, members = {}, [pid]
    with suppress(OSError):
        members += map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    for member in members:
        with suppress(OSError):
            fields = Path(f"/proc/{member}/stat").read_text().rpartition(")")[2].split()
            seconds[member] = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return seconds


def supervise(
    command: Sequence[str], environment: Mapping[str, str], folder: Path, log: Path, seconds: float
) -> Outcome:
    """Fuzzes for `seconds` of CPU time once the corpus is loaded, or until the process exits."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, env=environment, cwd=folder, stdout=output, stderr=output
        )
    used, deadline, stage = 0.0, float(_STARTUP_SECONDS), "loading"
    try:
        while process.poll() is None:
            family = _family(process.pid)
            used = max(used, sum(family.values()))
            if stage == "loading" and b"INITED" in log.read_bytes():
                deadline, stage = used + seconds, "fuzzing"
            elif used > deadline and stage == "fuzzing":
                process.send_signal(signal.SIGUSR1)
                deadline, stage = used + _HUNG_SECONDS, "stopping"
            elif used > deadline:
                # libFuzzer takes the first signal for a crash, and saves the input.
                for member in family:
                    with suppress(ProcessLookupError):
                        os.kill(member, signal.SIGKILL if stage == "hung" else signal.SIGABRT)
                deadline, stage = used + _HUNG_SECONDS, "hung"
            time.sleep(_POLL_SECONDS)
    finally:
        process.kill()
        process.wait()
    text = log.read_bytes()
    counts = re.findall(rb"^(?:#|stat::number_of_executed_units: )(\d+)", text, re.M)
    guided = b"INITED cov:" in text
    return Outcome(max(map(int, counts), default=0), used, process.returncode != 0, guided)
