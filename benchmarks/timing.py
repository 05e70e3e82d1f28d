"""Helpers that make every benchmark measure and report the same way."""

from __future__ import annotations

import gc
import math
import os
import platform
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "QUANTIZATION_THREADS",  # hivemind reads it once, on import.
)


def one_thread() -> None:
    """Hold torch, BLAS and the peers to one thread. Call it before using any peer."""
    from threadpoolctl import threadpool_limits

    # The variables reach libraries not yet loaded; the calls reach those that are.
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    threadpool_limits(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def best_time(
    fn: Callable[..., object], repeats: int = 5, setup: Callable[[], Any] | None = None
) -> float:
    """Return the least seconds of `repeats` calls to `fn()`.

    With `setup`, each call is `fn(setup())` and only `fn` is timed.
    """
    best = math.inf
    collecting = gc.isenabled()
    gc.disable()
    try:
        for _ in range(repeats):
            arguments = () if setup is None else (setup(),)
            start = time.perf_counter()
            result = fn(*arguments)
            best = min(best, time.perf_counter() - start)
            del result  # Freed after the clock stops, and before the next call allocates.
    finally:
        if collecting:
            gc.enable()
    return best


def best_of_turns(
    calls: Mapping[str, Callable[[], object]],
    before: Callable[[], object] = lambda: None,
    rounds: int = 15,
) -> dict[str, float]:
    """Return the least seconds of each call. They take turns, so that noise meets all alike."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            before()
            best[name] = min(best[name], best_time(call, 1))
    return best


def relative_error(original: Mapping[str, np.ndarray], decoded: Mapping[str, np.ndarray]) -> float:
    """Return |x - y|² / |x|² over a whole set, summed in float64."""
    lost = energy = 0.0
    for name, tensor in original.items():
        x, y = np.asarray(tensor, np.float64), np.asarray(decoded[name], np.float64)
        if x.shape != y.shape:
            raise ValueError(f"{name}: expected shape {x.shape}, found {y.shape}")
        lost += float(np.square(x - y).sum())
        energy += float(np.square(x).sum())
    if energy == 0:
        return 0.0 if lost == 0 else math.inf
    return lost / energy


def bits_per_value(size: int, tensors: Mapping[str, np.ndarray]) -> float:
    """Return the rate of a message of `size` bytes that holds `tensors`."""
    return 8 * size / sum(tensor.size for tensor in tensors.values())


def hardware() -> str:
    """Describe the processor and the software that a result depends on."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    processor = fields.get("model name") or platform.processor() or platform.machine()
    flags = fields.get("flags", "").split()
    if "avx512f" in flags:
        processor += " with AVX-512"
    elif "avx2" in flags:
        processor += " with AVX2"
    return (
        f"{processor}, {os.cpu_count()} cores, {platform.system()}, "
        f"Python {platform.python_version()}, NumPy {np.__version__}"
    )


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay out a table. Floats get three significant digits, or all their whole digits."""
    lines = [list(header), ["---"] * len(header), *([_cell(x) for x in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table and the blank line that ends it."""
    print(markdown_table(header, rows), end="\n\n", flush=True)


def _cell(value: object) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value).replace("|", "\\|")
