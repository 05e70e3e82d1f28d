"""The C inner loops, and the choice of SIMD level.

A kernel returns a negative status where a message breaks a rule; `REFUSALS` names the rule.
"""

import os
import re
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NoReturn, ParamSpec, TypeVar

import numpy as np

from .sources import checksum

__all__ = ["LEVELS", "NOTHING", "REFUSALS", "ieee", "native", "simd_level", "use_simd"]

P = ParamSpec("P")
T = TypeVar("T")

_SOURCES = os.path.join(os.path.dirname(__file__), "c")


def _is_command_line() -> bool:
    """Whether this process is `gradwire` or `python -m gradwire`."""
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    # Python puts "-m" there while it imports the package of the module that it will run.
    if program == "-m" and len(sys.argv) <= len(sys.orig_argv):
        program = re.sub(r"^-\w*?m", "", sys.orig_argv[-len(sys.argv)])
    return program in ("gradwire", "gradwire.exe", "gradwire.__main__")


def _stop(error: Exception) -> NoReturn:
    # Both forms of the command import the package before any code of theirs could catch this.
    if not _is_command_line():
        raise error from None
    if sys.stderr:
        print(f"gradwire: {error}", file=sys.stderr)
    sys.exit(2)  # The command's code for a mistake in usage.


def _needs_build(problem: str) -> ImportError:
    root = os.path.abspath(os.path.join(_SOURCES, "..", "..", ".."))
    command = f'run: {sys.executable} -m pip install --editable "{root}"'
    remedy = command if os.path.isdir(_SOURCES) else "install gradwire again"
    return ImportError(f"gradwire's C extension {problem}; {remedy}")


try:
    import _gradwire_native as native
except ModuleNotFoundError:
    _stop(_needs_build("is not built for this Python"))
# A wheel has no sources, and so nothing to compare.
if os.path.isdir(_SOURCES) and checksum(_SOURCES) != getattr(native, "SOURCE_CHECKSUM", None):
    _stop(_needs_build("was built from other sources than these"))

LEVELS = ("portable", "avx2", "avx512")[: native.BEST_LEVEL + 1]

REFUSALS = {
    -2: ("not-finite", "a scale, table entry or value to add is not finite"),
    -3: ("bits", "a bit string is not used up exactly"),
    -4: ("symbol", "a symbol is wider than its stream"),
    -5: ("rans-table", "a frequency table is malformed"),
    -6: ("rans-state", "an rANS state starts or ends at the wrong value"),
    -7: ("rans-words", "the rANS words are not used up exactly"),
    -8: ("positions", "positions are repeated, out of order, out of range or miscounted"),
    -9: ("table-code", "a code lies beyond its table"),
}

# Stands for a buffer that a call does not use.
NOTHING: np.ndarray[Any, np.dtype[Any]] = np.empty(0, np.uint8)

_level = LEVELS[-1]


def ieee(function: Callable[P, T]) -> Callable[P, T]:
    """Keeps subnormals during a call, even after `torch.set_flush_denormal(True)`.

    Each kernel does so for itself, but methods also compute their scales in NumPy and Python.
    """

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        return native.call_exactly(partial(function, *args, **kwargs))

    return guarded


def simd_level() -> str:
    """The instruction set that the kernels are using: portable, avx2 or avx512."""
    return _level


def use_simd(level: str) -> None:
    global _level
    if level not in LEVELS:
        raise ValueError(f"GRADWIRE_SIMD is {level!r}, but this CPU runs only {', '.join(LEVELS)}")
    native.use_level(LEVELS.index(level))
    _level = level


try:
    use_simd(os.environ.get("GRADWIRE_SIMD", "").strip().lower() or _level)
except ValueError as error:
    _stop(error)
