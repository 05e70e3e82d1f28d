"""Differences: every way to apply one agrees with `decode`, and a refusal changes no weight."""

import copy
import io
import random
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from unittest import mock

import numpy as np

import gradwire as gw
from gradwire.tensors import device

from ..decoders import keyed
from ..forge import checks, ids
from ..forge.reading import Declared, declarations, split
from ..seeds import messages
from .common import Bits, arguments_for, attempt, bits, prepare, refused
from .incremental import feed

__all__ = ["check", "prepare", "seeds"]


def seeds() -> Iterator[bytes]:
    return (data for data in messages() if any(t.based for t in declarations(split(data))))


def _rows(tensor: np.ndarray) -> np.ndarray:
    """A view with the bytes of an element in each row."""
    return tensor.reshape(-1).view(np.uint8).reshape(-1, tensor.itemsize)


class Trial:
    """One message, its base, and what `decode` makes of them. Each way gets a copy of the base."""

    def __init__(self, data: bytes, base: Any, options: dict[str, Any]) -> None:
        self.data, self.base, self.options = data, base, options
        self.decoded = attempt(gw.decode, data, base=base, **options)
        chain = split(data)
        self.kinds = {kind for kind, _ in chain}
        self.tensors: dict[Any, Declared] = {
            tensor.name.decode(errors="replace") if data[5] == ids.MAPPING else number: tensor
            for number, tensor in enumerate(declarations(chain))
        }

    def _fits(self, key: Any, held: dict[Any, np.ndarray]) -> bool:
        if key not in held or refused(self.decoded):
            return key in held
        own = keyed(self.decoded)[key]
        return (held[key].dtype, held[key].shape) == (own.dtype, own.shape)

    def _out(self, weights: Any) -> Any:
        """The message's structure, over the weights' own memory wherever that fits."""
        held, whole = keyed(weights), {} if refused(self.decoded) else keyed(self.decoded)
        out = {key: np.zeros_like(tensor) for key, tensor in whole.items()}
        out |= {key: held[key] for key in self.tensors if self._fits(key, held)}
        if self.data[5] == ids.SINGLE and len(out) == 1:
            return out.popitem()[1]
        return out if self.data[5] == ids.MAPPING else list(out.values())

    def in_place(self, start: Any) -> Bits | None:
        """The result, or None after a refusal."""
        weights = copy.deepcopy(start)
        out = self._out(weights)
        if refused(attempt(gw.decode, self.data, base=weights, out=out, **self.options)):
            assert bits(weights) == bits(start)
            return None
        others = keyed(start).keys() - self.tensors.keys()
        assert all(keyed(weights)[key].tobytes() == keyed(start)[key].tobytes() for key in others)
        return bits(out)

    def check_agreement(self, rng: random.Random) -> None:
        fed = attempt(feed, self.data, rng, base=self.base, **self.options)
        result = self.in_place(self.base)
        if refused(self.decoded):
            assert refused(fed)
            # In place, a part that has its result check already is no fault.
            resumes = any(tensor.patch for tensor in self.tensors.values())
            assert result is None or (resumes and self.decoded.refusal == "base-check")
            return
        weights = copy.deepcopy(self.base)
        out = self._out(weights)
        gw.load(io.BytesIO(self.data), base=weights, out=out, **self.options)
        assert result == bits(out) == bits(fed) == bits(self.decoded)

    def check_patch(self) -> None:
        weights, before = copy.deepcopy(self.base), bits(self.base)
        patch = attempt(gw.Patch, self.data, weights, **self.options)
        assert bits(weights) == before
        fits = all(self._fits(key, keyed(weights)) for key in self.tensors)
        if refused(self.decoded) or not fits or type(weights) is not type(self.decoded):
            assert refused(patch)
            return
        assert not refused(patch), patch
        after = before | bits(self.decoded)
        assert self._listed(patch) == after
        patch.apply(), patch.apply()
        assert bits(weights) == after
        assert self._listed(patch) == after
        patch.revert()
        assert bits(weights) == before

    def check_patch_without_base(self) -> None:
        patch = attempt(gw.Patch, self.data, **self.options)
        if not refused(patch):
            list(patch)
            with suppress(gw.InputError):
                patch.apply()
            assert not patch.applied
        if refused(self.decoded) or isinstance(patch, gw.LimitError):
            return
        based = {key: tensor for key, tensor in self.tensors.items() if tensor.based}
        replaces = all(set(tensor.layers) <= {ids.REPLACE} for tensor in based.values())
        assert refused(patch) != (replaces and self.kinds & {ids.BASE, ids.STATE} == {ids.STATE})
        if not refused(patch):
            found = self._listed([change for change in patch if change[0] in based])
            assert all(found[key] == bits(self.decoded)[key] for key in based)

    def _listed(self, changes: Any) -> Bits:
        """The base, with the changes made one by one."""
        weights = keyed(copy.deepcopy(self.base))
        for key, indices, values in changes:
            assert indices.dtype == np.int64 and values.dtype == weights[key].dtype
            assert (np.diff(indices, prepend=-1) > 0).all()
            _rows(weights[key])[indices] = _rows(values)
        return bits(weights)

    def check_on_a_device(self) -> None:
        """Torch's CPU stands in for an accelerator."""
        try:
            weights = gw.decode(gw.encode(self.base, "raw", version=2), framework="torch")
        except gw.InputError:  # torch lacks a dtype.
            return
        on_host = attempt(gw.Patch, self.data, self.base, **self.options)
        with mock.patch.object(device, "is_accelerator", lambda place: True):
            patch = attempt(gw.Patch, self.data, weights, **self.options)
            assert refused(patch) == refused(on_host)
            if refused(patch):
                return
            patch.apply()
        assert bits(gw.decode(gw.encode(weights, "raw", version=2))) == self._listed(on_host)

    def check_resuming(self, rng: random.Random) -> None:
        """As after a write that stopped part of the way."""
        weights = copy.deepcopy(self.base)
        for key, tensor in self.tensors.items():
            if tensor.patch:
                old, new = _rows(keyed(weights)[key]), _rows(keyed(self.decoded)[key])
                size = checks.part_elements(tensor.part_order)
                for at in range(0, len(old), size):
                    if rng.random() < 0.5:
                        old[at : at + size] = new[at : at + size]
        assert self.in_place(weights) == bits(self.decoded)

    def check_wrong_base(self, key: Any, rng: random.Random) -> None:
        weights = copy.deepcopy(self.base)
        rows = _rows(keyed(weights)[key])
        at = rng.randrange(len(rows))
        rows[at, rng.randrange(rows.shape[1])] ^= 1
        for way in gw.decode, gw.verify, gw.Patch:
            outcome = attempt(way, self.data, base=weights, **self.options)
            assert isinstance(outcome, gw.MismatchError), outcome
        # The flipped bit may be all that the patch does to its part.
        is_applied = (rows[at] == _rows(keyed(self.decoded)[key])[at]).all()
        assert self.in_place(weights) in (None, is_applied and bits(self.decoded))


def check(data: bytes) -> None:
    rng, options = random.Random(zlib.crc32(data)), arguments_for(data)
    base = options.pop("base")
    if base is None or len(data) < 6:
        return
    # `Patch` wants the message's own structure, where the format takes one tensor for a list.
    if data[5] == ids.LIST and isinstance(base, np.ndarray):
        base = [base]
    elif data[5] == ids.SINGLE and isinstance(base, list) and base:
        base = base[0]
    trial = Trial(data, base, options)
    trial.check_agreement(rng)
    trial.check_patch()
    trial.check_patch_without_base()
    if rng.random() < 0.2:
        trial.check_on_a_device()
    if refused(trial.decoded):
        return
    if ids.BASE not in trial.kinds:
        trial.check_resuming(rng)
    if checked := [key for key, tensor in trial.tensors.items() if tensor.base_checks]:
        trial.check_wrong_base(rng.choice(checked), rng)
