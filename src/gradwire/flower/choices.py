"""Which codec each tensor of a model gets, and which tensors stay exact."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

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


def _are_globs(globs: object) -> bool:
    listed = isinstance(globs, Collection) and all(isinstance(glob, str) for glob in globs)
    return listed and not isinstance(globs, str)


class ExactTensors:
    """With no `globs`, the usual buffers; in a model without names, all below rank 2."""

    def __init__(self, globs: Collection[str] | None) -> None:
        if globs is not None and not _are_globs(globs):
            raise gw.InputError(f"exact must be a list of globs, such as ['*.bias'], not {globs!r}")
        self._globs = globs
        self._untried = [glob for glob in globs or () if glob not in BUFFERS]
        # FedAvg turns an integer tensor into float64, and it is still a counter afterwards.
        self._counters: set[str] = set()

    def of(self, model: Tensors) -> set[str]:
        # A mistyped glob would leave lossy what the user meant to keep exact.
        for glob in self._untried:
            if not any(_matches(name, glob) for name in model):
                log.warning("No tensor's name matches %r, which is listed in exact", glob)
        self._untried = []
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


def checked(codec: gw.CodecLike) -> gw.CodecLike:
    """A misspelling shows when the strategy is made, and not in the first round."""
    if isinstance(codec, Mapping) and not _are_globs(codec):
        raise gw.CodecError("the keys of a mapping of rules are globs, such as '*.bias'")
    if not callable(codec):
        for one in codec.values() if isinstance(codec, Mapping) else [codec]:
            gw.Codec.parse(str(gw.Codec.of(one)))
    return codec
