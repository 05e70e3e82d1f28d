"""Check that messages are whole and would decode."""

import argparse

import gradwire as gw

from .. import options
from ..errors import EXPECTED, Exit, report
from ..formats.message_file import open_message
from ..formats.registry import open_base
from ..progress import Progress
from ..text import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="IN.gw", help=options.MESSAGE_HELP)
    options.add(parser, "--base", "--follows", "--no-limits", "--quiet")


def run(args: argparse.Namespace) -> Exit:
    codes = []
    with open_base(args.base, args.no_limits) as base:
        for path in args.inputs:
            try:
                with (
                    Progress(f"verifying {path}", quiet=args.quiet),
                    open_message(path, args.no_limits) as message,
                ):
                    held = message.base_from(base)
                    gw.verify(message.data, base=held, follows=args.follows, limits=message.limits)
            except EXPECTED as error:
                codes.append(report(error))
            else:
                if not args.quiet:
                    show(f"{path}: ok")
    # Damage has the lowest code, so another file's trouble never hides it.
    return min(codes, default=Exit.DONE)
