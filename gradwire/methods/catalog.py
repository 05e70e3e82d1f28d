"""`catalog`: everything that a codec string can name."""

import dataclasses
from typing import NamedTuple

from ..format.coders.registry import coder_names
from .layout import ENCODINGS
from .registry import METHODS, PRESETS
from .stage import Layered, Quantizer, Selector, Transform, options_of

_KINDS = {Transform: "transform", Selector: "selector", Quantizer: "quantizer", Layered: "layered"}


class Listing(NamedTuple):
    """`kind` is transform, selector, quantizer, layered, preset, index or coder. Each option is
    written as `name=default`, or `name=` if it has none."""

    kind: str
    name: str
    options: tuple[str, ...]
    summary: str


def catalog() -> list[Listing]:
    """Methods, presets, index encodings and coders, plug-ins included."""
    found = []
    for name, method in METHODS.items():
        fields = options_of(method)
        options = tuple(
            f"{f.name}={'' if f.default in (None, dataclasses.MISSING) else str(f.default).lower()}"
            for f in fields
        )
        kind = next(label for base, label in _KINDS.items() if issubclass(method, base))
        summary = " ".join((method.__doc__ or "").split("\n\n")[0].split())
        found.append(Listing(kind, name, options, summary))
    found += [Listing("preset", name, (), text) for name, text in PRESETS.items()]
    found += [Listing("index", name, (), "") for name in ENCODINGS]
    return found + [Listing("coder", name, (), "") for name in ("auto", *coder_names())]
