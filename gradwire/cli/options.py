"""Options that several commands share."""

import argparse

import gradwire as gw

from .failures import Failure

INPUT_HELP = "a safetensors, .npy, .npz, torch or gradwire file; - is standard input"
MESSAGE_HELP = "a gradwire message; - is standard input"


def codec(text: str) -> gw.Codec:
    try:
        return gw.Codec.parse(text)
    except gw.CodecError as error:
        raise Failure(f"{error} (see `gradwire codecs`)") from None


def _thread_count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="where to write; - is standard output"
    )
    add_force(parser)


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--force", action="store_true", help="replace an existing file")


def add_base(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--base", metavar="FILE", help="the checkpoint that the message is a difference from"
    )


def add_limits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-limits", action="store_true", help="trust the message, however much it asks for"
    )


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=_thread_count, metavar="N", help="default: one a core, at most 8"
    )


def add_quiet(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-q", "--quiet", action="store_true", help="print no progress or summary")


def add_json(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def check_one_pipe(*paths: str | None) -> None:
    if paths.count("-") > 1:
        raise Failure("only one input can be standard input")
