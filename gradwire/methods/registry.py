"""The methods and presets that codec strings can name."""

import re
from typing import TypeVar

from ..errors import CodecError
from .budget import Budget
from .exact import Lossless, Raw
from .lowrank import LowRank
from .quantizers.affine import Affine
from .quantizers.cast import Cast
from .quantizers.codebook import Codebook
from .quantizers.dither import Dither, Qsgd
from .quantizers.jointsq import JointSQ
from .quantizers.natural import Natural, NaturalDither
from .quantizers.sign import Sign
from .selectors.bernoulli import Bernoulli
from .selectors.randk import RandK
from .selectors.threshold import Threshold
from .selectors.topk import TopK
from .stage import Quantizer, Selector, Stage
from .transforms import Dct, Rotate

_BUILT_IN: tuple[type[Stage], ...] = (
    Dct,
    Rotate,
    TopK,
    RandK,
    Bernoulli,
    Threshold,
    Lossless,
    Raw,
    Cast,
    Affine,
    Codebook,
    Dither,
    Qsgd,
    Natural,
    NaturalDither,
    Sign,
    JointSQ,
    LowRank,
    Budget,
)
METHODS = {method.name: method for method in _BUILT_IN}

PRESETS = {
    "topk_int8": "topk(ratio=0.1) + affine(bits=8, symmetric=true, block=tensor)",
    "sparseloco": "topk(k=64, tile=64) + codebook(bins=4, sigmas=6)",
    "demo": "dct(tile=64) + topk(k=32, tile=64)",
}

M = TypeVar("M", bound=type[Selector] | type[Quantizer])


def register_method(method: M) -> M:
    """Lets codec strings name a `Selector` or `Quantizer`; a dataclass's fields are its options."""
    from .parsing import parse

    if not isinstance(method, type) or not issubclass(method, Selector | Quantizer):
        raise CodecError(f"expected a subclass of Selector or Quantizer, not {method!r}")
    name = getattr(method, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[a-z_][a-z0-9_]*", name):
        raise CodecError(f"a method's name is made of a-z, 0-9 and '_', not {name!r}")
    if name in (*PRESETS, "index", "coder") or METHODS.get(name) in _BUILT_IN:
        raise CodecError(f"the name {name!r} is taken")
    METHODS[name] = method
    parse.cache_clear()
    return method
