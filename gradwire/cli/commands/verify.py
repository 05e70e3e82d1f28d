"""Check that messages are whole and would decode."""

import argparse

import gradwire as gw

from .. import options
from ..failures import EXPECTED, Exit, blaming, report
from ..files import mapped, open_input
from ..formats.checkpoint import Checkpoint
from ..formats.choosing import open_base
from ..messages import base_for, limits_for, one_message
from ..progress import Progress
from ..text import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="IN.gw", help=options.MESSAGE_HELP)
    options.add_base(parser)
    options.add_limits(parser)
    options.add_quiet(parser)


def run(given: argparse.Namespace) -> Exit:
    options.check_one_pipe(*given.inputs, given.base)
    codes = []
    with open_base(given.base, given.no_limits) as base:
        for path in given.inputs:
            try:
                _verify(path, base, given)
            except EXPECTED as error:
                codes.append(report(error))
            else:
                if not given.quiet:
                    show(f"{path}: ok")
    # Damage has the lowest code, so another file's trouble never hides it.
    return min(codes, default=Exit.DONE)


def _verify(path: str, base: Checkpoint | None, given: argparse.Namespace) -> None:
    with (
        Progress(f"verifying {path}", quiet=given.quiet),
        open_input(path) as file,
        blaming(path),
        one_message(file),
    ):
        limits = limits_for(file, given.no_limits)
        gw.verify(mapped(file), base=base_for(file, base), limits=limits)
