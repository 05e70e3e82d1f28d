"""Which codec each tensor of a model gets, and which tensors stay exact."""

import inspect
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from numbers import Integral, Real

import numpy as np

import gradwire as gw

from .protocol import Tensors, log

# Normalization statistics as torch, Keras and Flax name them. A variance must not turn negative.
BUFFERS = (
    *("*running_mean", "*running_var", "*num_batches_tracked"),
    *("*moving_mean*", "*moving_variance*", "*batch_stats*"),
)


def _matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


class ExactTensors:
    """The choice of tensors that are never approximated.

    With no `globs`, they are the usual buffers; in a model without names, all below rank 2.
    """

    def __init__(self, globs: Collection[str] | None) -> None:
        listed = isinstance(globs, Collection) and all(isinstance(glob, str) for glob in globs)
        if globs is not None and (isinstance(globs, str) or not listed):
            raise gw.InputError(f"exact must be a list of globs, such as ['*.bias'], not {globs!r}")
        self._globs = globs
        self._unchecked_globs = [glob for glob in globs or () if glob not in BUFFERS]
        # FedAvg turns an integer tensor into float64, and it is still a counter afterwards.
        self._counters: set[str] = set()

    def of(self, model: Tensors) -> set[str]:
        # A mistyped glob would leave lossy what the user meant to keep exact.
        for glob in self._unchecked_globs:
            if not any(_matches(name, glob) for name in model):
                log.warning("No tensor's name matches %r, which is listed in exact", glob)
        self._unchecked_globs = []
        self._counters |= {name for name, tensor in model.items() if tensor.dtype.kind != "f"}
        globs = BUFFERS if self._globs is None else self._globs
        nameless = self._globs is None and all(name.isdecimal() for name in model)
        return {
            name
            for name, tensor in model.items()
            if name in self._counters
            or any(_matches(name, glob) for glob in globs)
            or (nameless and tensor.ndim < 2)
            # There is no difference from the -inf of an attention mask.
            or not np.isfinite(tensor).all()
        }


def checked_codec(codec: gw.CodecLike) -> gw.CodecLike:
    """A misspelling or a schedule shows when the strategy is made, and not in the first round."""
    gw.match_rules(codec, {}, warn=False)
    if not callable(codec):
        for one in codec.values() if isinstance(codec, Mapping) else [codec]:
            # It travels as text, which a stage that is not registered cannot.
            gw.Codec.parse(str(one.codec if isinstance(one, gw.Rule) else gw.Codec.of(one)))
        return codec
    try:
        inspect.signature(codec).bind("name", "shape", "dtype")
    except TypeError:
        raise gw.CodecError(
            "a function must take (name, shape, dtype). CompressedStrategy takes no schedule: "
            "to change the uplink's codec, set strategy.codec between rounds"
        ) from None
    except ValueError:  # It has no signature, so only calling it will tell.
        pass
    return codec


def checked_decay(decay: float, error_feedback: bool) -> float:
    """It is 0 without feedback."""
    if not isinstance(decay, float | Real) or not 0 <= decay <= 1:
        raise gw.InputError(f"decay must be from 0 to 1, not {decay!r}")
    return float(decay) if error_feedback else 0.0


def checked_seed(seed: int | None) -> int | None:
    if seed is not None and not (isinstance(seed, int | Integral) and 0 <= seed < 1 << 63):
        raise gw.InputError(f"seed must be None or an integer from 0 to 2^63, not {seed!r}")
    return None if seed is None else int(seed)


class RuleMatcher:
    """Gives each tensor that is not exact its rule, and warns of an unused glob only once."""

    def __init__(self) -> None:
        self._checked_globs: list[str] = []

    def match(self, codec: gw.CodecLike, model: Tensors, exact: set[str]) -> dict[str, gw.Rule]:
        globs = list(codec) if isinstance(codec, Mapping) else []
        # An exact tensor needs no rule, but a glob that matches one is no mistake.
        forms = {
            name: (tensor.shape, tensor.dtype)
            for name, tensor in model.items()
            if name not in exact or any(_matches(name, glob) for glob in globs)
        }
        rules = gw.match_rules(codec, forms, warn=globs != self._checked_globs)
        self._checked_globs = globs
        return {name: rule for name, rule in rules.items() if name not in exact}
