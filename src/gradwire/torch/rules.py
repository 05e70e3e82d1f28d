"""Which codec a tensor gets, when it travels under another name than the user's."""

import inspect
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from torch import Tensor

import gradwire as gw

# What an `Encoder` takes: rules, or a function of the step that gives rules.
Schedule: TypeAlias = "gw.CodecLike | Callable[[int], gw.CodecLike]"

_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"
_parsed = lru_cache(maxsize=256)(gw.Codec.parse)


def short_name(number: int) -> str:
    """A parameter's name on the wire. Real names can cost as much as a small tensor's values."""
    high, low = divmod(number, len(_DIGITS))
    return (short_name(high) if high else "") + _DIGITS[low]


def rules_at(schedule: Any, step: int) -> Any:
    try:
        takes_step = callable(schedule) and bool(inspect.signature(schedule).bind(0))
    except (TypeError, ValueError):
        takes_step = False
    return schedule(step) if takes_step else schedule


def by_name(rules: Any) -> bool:
    return isinstance(rules, Mapping) or callable(rules)


def codec_for(rules: Any, name: str, tensor: Tensor) -> gw.Codec:
    if isinstance(rules, Mapping):
        matches = (one for glob, one in rules.items() if glob == name or fnmatchcase(name, glob))
        rules = next(matches, None)
        if rules is None:
            raise gw.CodecError("no rule matches this tensor; a last rule for '*' would").at(name)
    elif callable(rules):
        kind = str(tensor.dtype).removeprefix("torch.")
        rules = rules(name, tuple(tensor.shape), np.dtype(getattr(ml_dtypes, kind, kind)))
    return _parsed(rules) if isinstance(rules, str) else gw.Codec.of(rules)
