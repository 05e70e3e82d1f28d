"""Which codec a tensor gets, when it travels under another name than the user's."""

import re
from collections.abc import Callable, Collection, Mapping
from itertools import islice
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

import gradwire as gw

# What an `Encoder` takes: rules, or a function of the step that gives rules.
Schedule: TypeAlias = "gw.CodecLike | Callable[[int], gw.CodecLike]"

# torch.compile keeps the module that it was given under this attribute.
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")


def short_name(number: int) -> str:
    """A parameter's name on the wire. Real names can cost as much as a small tensor's values."""
    return np.base_repr(number, 36).lower()


def uncompiled(names: Collection[str]) -> dict[str, str]:
    """What each name is without `torch.compile`, unless that would make two of them the same."""
    plain = {name: _COMPILED.sub("", name) for name in names}
    return plain if len(set(plain.values())) == len(plain) else {name: name for name in names}


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    # NumPy has no complex32, and complex64 holds its values.
    kind = "complex64" if dtype == torch.complex32 else str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, kind, kind))


def rules_for(
    rules: gw.CodecLike, tensors: Mapping[str, Tensor], checked: set[tuple[str, ...]]
) -> dict[str, gw.Rule]:
    """Each tensor's rule. Globs that match nothing get a warning, unless they are in `checked`."""
    if isinstance(rules, str) and len(tensors) > 1:
        # One codec serves all, so one tensor can stand for them.
        (rule,) = rules_for(rules, dict(islice(tensors.items(), 1)), checked).values()
        return dict.fromkeys(tensors, rule)
    globs = tuple(rules) if isinstance(rules, Mapping) else ()
    if isinstance(rules, Mapping) and all(isinstance(glob, str) for glob in globs):
        rules = {plain: rules[glob] for glob, plain in uncompiled(globs).items()}
    names = uncompiled(tensors)
    forms = {names[name]: (tuple(t.shape), numpy_dtype(t.dtype)) for name, t in tensors.items()}
    found = gw.match_rules(rules, forms, warn=globs not in checked)
    if tensors:
        checked.add(globs)
    return {name: found[plain] for name, plain in names.items()}
