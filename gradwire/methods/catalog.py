"""The built-in methods, those from outside, and the list of all that a codec string can name."""

import dataclasses
import re
from typing import NamedTuple, TypeVar

from ..errors import CodecError
from ..format.coders.registry import coder_names
from .budget import Budget
from .lowrank import LowRank
from .options import options_of
from .parsing import METHODS, PRESETS
from .quantizers.affine import Affine
from .quantizers.cast import Cast
from .quantizers.codebook import Codebook
from .quantizers.dither import Dither, Qsgd
from .quantizers.jointsq import JointSQ
from .quantizers.lossless import Lossless, Raw
from .quantizers.natural import Natural, NaturalDither
from .quantizers.sign import Sign
from .segments import ENCODINGS
from .selectors.bernoulli import Bernoulli
from .selectors.randk import RandK
from .selectors.threshold import Threshold
from .selectors.topk import TopK
from .stage import Layered, Quantizer, Selector, Stage, Transform, parse_codec
from .transforms import Dct, Rotate

_BUILT_IN: tuple[type[Stage], ...] = (
    *(Dct, Rotate),
    *(TopK, RandK, Bernoulli, Threshold),
    *(Lossless, Raw, Cast, Affine, Codebook, Dither, Qsgd, Natural, NaturalDither, Sign, JointSQ),
    *(LowRank, Budget),
)
METHODS.update({method.name: method for method in _BUILT_IN})

_KINDS = {Transform: "transform", Selector: "selector", Quantizer: "quantizer", Layered: "layered"}

M = TypeVar("M", bound=type[Selector] | type[Quantizer])


def register_method(method: M) -> M:
    """Lets codec strings name a `Selector` or `Quantizer`; a dataclass's fields are its options."""
    if not isinstance(method, type) or not issubclass(method, Selector | Quantizer):
        raise CodecError(f"expected a subclass of Selector or Quantizer, not {method!r}")
    name = getattr(method, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[a-z_][a-z0-9_]*", name):
        raise CodecError(f"a method's name is made of a-z, 0-9 and '_', not {name!r}")
    if name in (*PRESETS, "index", "coder") or METHODS.get(name) in _BUILT_IN:
        raise CodecError(f"the name {name!r} is taken")
    METHODS[name] = method
    parse_codec.cache_clear()
    return method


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
