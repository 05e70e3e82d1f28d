"""From arguments to an exit code: whatever goes wrong becomes one line."""

import argparse
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, NoReturn

import gradwire as gw

from .commands import codecs, compare, decode, demo, encode, inspect, publish, pull, verify
from .errors import EXPECTED, Exit, Failure, report
from .files import check_standard_streams

_MODULES = demo, encode, decode, inspect, verify, compare, publish, pull, codecs
_COMMANDS = {module.__name__.rpartition(".")[2]: module for module in _MODULES}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Failure(f"{message} (see `{self.prog} --help`)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="gradwire",
        description="Compress gradients and checkpoints into checked messages, and back.",
        epilog="Exit codes: 0 done, 1 damaged input, 2 usage, 3 refused by a limit or as "
        "unsupported, 4 the system failed. Start with `gradwire demo`.",
        allow_abbrev=False,
    )
    version = f"gradwire {gw.__version__} ({gw.simd_level()} kernels)"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    return parser


def _run(arguments: Sequence[str]) -> int:
    parser = _parser()
    if not arguments:
        parser.print_help(sys.stderr)
        return Exit.USAGE
    if not arguments[0].startswith("-") and arguments[0] not in _COMMANDS:
        near = get_close_matches(arguments[0], _COMMANDS, 1)
        hint = f"did you mean `{near[0]}`?" if near else f"the commands are {', '.join(_COMMANDS)}"
        raise Failure(f"there is no command {arguments[0]!r}: {hint}")
    try:
        args, unknown = parser.parse_known_args(arguments)
    except SystemExit:  # --help or --version has been printed.
        return Exit.DONE
    if unknown:
        hint = "; put the whole codec in quotes" if unknown[0].startswith("+") else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    if args.command is None:
        parser.error("a command is needed")
    paths = vars(args)
    check_standard_streams([paths.get("input"), *paths.get("inputs", ()), paths.get("base")])
    return int(_COMMANDS[args.command].run(args) or Exit.DONE)


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """SIGTERM would otherwise end the process with its temporary file still there."""

    def leave(number: int, frame: Any) -> NoReturn:
        sys.exit(128 + number)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and gives its exit code."""
    _replace_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _exit_on_sigterm():
            code = _run(sys.argv[1:] if arguments is None else arguments)
            sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except BrokenPipeError:
        _drop_unwritten_output()
        return Exit.BROKEN_PIPE
    except EXPECTED as error:
        _drop_unwritten_output()
        return report(error)


def _replace_closed_streams() -> None:
    """After `2>&-` Python has None. Remarks are then dropped, but data must still fail."""
    for name, access, mode in (
        ("stdin", os.O_WRONLY, "r"),
        ("stdout", os.O_RDONLY, "w"),
        ("stderr", os.O_WRONLY, "w"),
    ):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, access), mode))


def _drop_unwritten_output() -> None:
    """Python flushes again as it exits, and would print a second complaint."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
