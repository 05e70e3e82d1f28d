"""`cast`: a narrower float on the wire."""

from dataclasses import dataclass

import numpy as np

from ..._kernels import native
from ...format.values import Block, RawBlock
from ...tensors.dtypes import BY_NAME, F32, F64, U32, Array, widen
from ...tensors.statistics import finite, require_finite
from ..context import Context
from ..plan import Rounding
from ..stage import Quantizer

_ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
_ALIASES |= dict.fromkeys(("float8", "fp8", "e4m3", "e4m3fn", "float8_e4m3"), "float8_e4m3fn")
_ALIASES |= {"e5m2": "float8_e5m2"}


@dataclass(frozen=True, kw_only=True)
class Cast(Quantizer):
    """Rounds to a narrower float, saturating at its largest value. `float8` is float8_e4m3fn."""

    name = "cast"
    overshoots = False
    dtype: str

    def __post_init__(self) -> None:
        if isinstance(self.dtype, str):
            object.__setattr__(self, "dtype", _ALIASES.get(self.dtype, self.dtype))
        self._choice("dtype", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")

    def prepare(self, values: Array, context: Context) -> Rounding:
        return self

    def round(self, values: Array, offset: int, context: Context) -> Block:
        stored, wide = BY_NAME[self.dtype], widen(values)
        if wide.dtype == F64:
            wide = _to_float32(wide, sticky=stored.is_narrow)
        if not stored.is_narrow:
            require_finite(wide)
            return RawBlock(wide, True)
        elements = np.empty(values.size, stored.numpy)
        finite(native.narrow(wide, stored.id, elements))
        return RawBlock(elements, True)


def _to_float32(values: Array, sticky: bool) -> Array:
    """`sticky` rounds to odd, after which a second rounding gives what one alone would."""
    require_finite(values)
    largest = float(np.finfo(F32).max)
    values = np.clip(values, -largest, largest)
    single = values.astype(F32)
    if sticky:
        inexact, bits = single != values, single.view(U32)
        bits -= np.abs(single) > np.abs(values)
        bits |= inexact
    return single
