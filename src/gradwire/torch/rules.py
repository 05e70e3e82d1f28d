"""Which codec a tensor gets, when it travels under another name than the user's."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from torch import Tensor

import gradwire as gw

# What an `Encoder` takes: rules, or a function of the step that gives rules.
Schedule: TypeAlias = "gw.CodecLike | Callable[[int], gw.CodecLike]"

_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"


def short_name(number: int) -> str:
    """A parameter's name on the wire. Real names can cost as much as a small tensor's values."""
    high, low = divmod(number, len(_DIGITS))
    return (short_name(high) if high else "") + _DIGITS[low]


def by_name(rules: Any) -> bool:
    return isinstance(rules, Mapping) or callable(rules)


def codec_for(rules: Any, name: str, tensor: Tensor) -> gw.Codec:
    kind = str(tensor.dtype).removeprefix("torch.")
    return gw.codec_for(rules, name, tuple(tensor.shape), np.dtype(getattr(ml_dtypes, kind, kind)))
