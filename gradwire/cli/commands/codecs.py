"""List everything that a codec can name."""

import argparse
import json
import shutil
import textwrap

import gradwire as gw

from .. import options
from ..text import show

_HEADINGS = {
    "layered": "Whole codecs, which choose their own layers",
    "transform": "Transforms",
    "selector": "Selectors",
    "quantizer": "Quantizers",
    "preset": "Presets",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add(parser, "--json")


def run(args: argparse.Namespace) -> None:
    listings = gw.catalog()
    if args.json:
        print(json.dumps([one._asdict() for one in listings], indent=2))
        return
    width = max(min(shutil.get_terminal_size().columns, 100) - 7, 20)
    show("A codec is transform + selector + quantizer + index(...) + coder(...), in that")
    show('order, each of them optional: "topk(ratio=1%) + affine(bits=8)".')
    for kind, heading in _HEADINGS.items():
        show()
        show(heading)
        for one in (one for one in listings if one.kind == kind):
            show(f"  {one.name}({', '.join(one.options)})" if one.options else f"  {one.name}")
            for line in textwrap.wrap(one.summary.replace("`", ""), width):
                show(f"      {line}")
    show()
    for kind in ("index", "coder"):
        show(f"{kind}(...) takes {', '.join(one.name for one in listings if one.kind == kind)}")
