"""Try codecs on your own tensors: size, error and speed."""

import argparse
import json
import os
from dataclasses import asdict

from .. import options
from ..benchmark import measure, show_measurements
from ..errors import Failure
from ..formats.registry import open_base, open_checkpoint
from ..plot import Plot
from ..text import counted, show, size

_CODECS = (
    "raw",
    "lossless",
    "cast(dtype=bfloat16)",
    *(f"affine(bits={bits})" for bits in (8, 4, 2)),
    "sign",
    *(f"topk(ratio={ratio}) + affine(bits=8)" for ratio in (0.1, 0.01)),
    "sparseloco",
    "lowrank(rank=4)",
    *(f"budget(bits={bits})" for bits in (8, 4, 2, 1, 0.5, 0.1)),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="FILE", help=options.INPUT_HELP)
    parser.add_argument(
        "-c",
        "--codec",
        type=_checked,
        action="append",
        help="try this in place of the usual range; repeat it for more",
    )
    parser.add_argument("--base", metavar="FILE", help="send the difference from this checkpoint")
    parser.add_argument(
        "--link",
        type=options.bits_per_second,
        metavar="SPEED",
        help="such as 100Mbit: add the time to encode, send and decode",
    )
    parser.add_argument("--plot", metavar="IMAGE", help="draw error against bits: .png, .svg, .pdf")
    options.add(parser, "--force", "--json", "--no-limits", "--threads", "--quiet")


def _checked(text: str) -> str:
    """The user's spelling is kept, since a preset would print as all of its stages."""
    options.codec(text)
    return " ".join(text.split())


def run(args: argparse.Namespace) -> None:
    plot = None if args.plot is None else Plot(args.plot, args.force, [args.input, args.base])
    with (
        open_base(args.base, args.no_limits) as base,
        open_checkpoint(args.input, args.no_limits) as tensors,
    ):
        if not tensors.value_count:
            raise Failure("the file holds no values")
        found = measure(tensors, args.codec or _CODECS, base, args.threads, args.quiet)
        if not found:
            raise Failure("the tensors are too small for every one of these budgets")
    name = "standard input" if args.input == "-" else os.path.basename(args.input)
    title = f"{name}: {counted(len(tensors), 'tensor')}, {counted(tensors.value_count, 'value')}"
    if args.json:
        rows = [asdict(one) for one in found]
        for row, one in zip(rows, found, strict=True) if args.link else ():
            row["total_seconds"] = one.seconds_over(args.link)
        print(json.dumps(rows, indent=2))
    else:
        show(f"{title}, {size(tensors.nbytes)}")
        show()
        show_measurements(found, args.link)
        show()
        show(f"error is |x - decoded|^2 / |x{'' if base is None else ' - base'}|^2.")
    if plot:
        plot.draw(found, title)
