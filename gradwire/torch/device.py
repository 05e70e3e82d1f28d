"""`DeviceEncoder`: error feedback and top-k selection where the tensor lives.

Only the survivors cross to the host. They go through the ordinary encoder as a `Sparse`, under the
same codec, whose selector then keeps them all. What the message decodes to is taken off the
residual on the device, so quantization error is fed back too.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gradwire as gw

from .atomic import Atomic
from .floats import all_finite, working_dtype
from .rules import Schedule, numpy_dtype
from .selection import select

Key = str | int
_STATE_VERSION = 1


@dataclass
class _Changes:
    """What committing a message does. A residual of None has moved to the host."""

    residuals: dict[Key, Tensor | None] = field(default_factory=dict)
    hosted: set[Key] = field(default_factory=set)


class _Selected(NamedTuple):
    codec: gw.Codec
    x: Tensor
    survivors: gw.Sparse


class DeviceEncoder(Atomic, gw.Encoder):
    """An `Encoder` that keeps the residuals of `topk` codecs on each torch tensor's own device.

    Other codecs, `topk` after a transform, and other kinds of array go through the host as usual.
    The squares in `stats` cover only the entries that reached the host.
    """

    def __init__(self, codec: Schedule, **options: Any) -> None:
        super().__init__(codec, **options)
        # Both are replaced and never changed, so that a copy of the encoder can share them.
        self._on_device: dict[Key, Tensor] = {}
        # A tensor whose residual is on the host stays there, whatever its codec becomes.
        self._on_host: set[Key] = set()

    @property
    def residuals(self) -> dict[Key, Any]:
        """A copy of each residual: a torch tensor for those that are kept on a device."""
        with self.lock:
            self._require_consistent()
            return super().residuals | {key: one.clone() for key, one in self._on_device.items()}

    def prepare(
        self,
        tensors: Any,
        *,
        codec: gw.CodecLike | None = None,
        metadata: Mapping[str, Any] | None = None,
        base: Any = None,
        version: int | None = None,
        tree: gw.Tree | None = None,
    ) -> gw.Pending:
        if tree is None and gw.is_nested(tensors):
            tensors, tree = gw.flatten(tensors)
        with self.lock, torch.no_grad():
            self._require_consistent()
            rules, changes = self.rules if codec is None else codec, _Changes()
            tied: dict[Hashable, _Selected] | None = {} if base is None else None
            sent = {k: self._select(k, one, rules, changes, tied) for k, one in _items(tensors)}
            packed = _packed(tensors, sent)
            pending = super().prepare(
                packed, codec=rules, metadata=metadata, base=base, version=version, tree=tree
            )
            if any(x is not None for x in changes.residuals.values()):
                self._subtract(pending.data, packed, changes)
            pending.extra = changes
            return pending

    def commit(self, *prepared: gw.Pending) -> None:
        with self.lock:
            self._require_consistent()
            step, self._half_changed = self.step, True
            try:
                super().commit(*prepared)
            finally:
                self._half_changed = self.step != step
            residuals: dict[Key, Tensor | None] = dict(self._on_device)
            for one in prepared if all(one.finite for one in prepared) else ():
                self._on_host = self._on_host | one.extra.hosted
                residuals |= one.extra.residuals
            self._on_device = {key: one for key, one in residuals.items() if one is not None}
            # The host's residuals for the survivors are already part of those on the device.
            super().forget(set(self._on_device))
            self._half_changed = False

    def forget(self, names: set[Key] | None) -> None:
        with self.lock:
            if names is not None:
                self._require_consistent()
            gone = {*self._on_device, *self._on_host} if names is None else names
            with self._changing():
                super().forget(names)
                self._on_device = {k: one for k, one in self._on_device.items() if k not in gone}
                self._on_host = self._on_host - gone

    def state_dict(self) -> dict[str, Any]:
        with self.lock:
            self._require_consistent()
            kept = {key: one.to("cpu", copy=True) for key, one in self._on_device.items()}
            return {"version": _STATE_VERSION, "host": super().state_dict(), "device": kept}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Also takes the state of a plain `Encoder`, whose residuals then stay on the host."""
        ours = isinstance(state, Mapping) and "host" in state
        if ours and state.get("version") != _STATE_VERSION:
            found = f"{_STATE_VERSION}, not {state.get('version')!r}"
            raise gw.InputError(f"expected a DeviceEncoder's state of version {found}")
        kept = state.get("device") if ours else {}
        if not isinstance(kept, Mapping) or not all(
            isinstance(one, Tensor) and one.is_floating_point() and all_finite([one])
            for one in kept.values()
        ):
            raise gw.InputError("the DeviceEncoder's state is damaged: expected finite tensors")
        on_device = {key: residual.clone() for key, residual in kept.items()}
        with self.lock, self._changing(gw.InputError):
            super().load_state_dict(state["host"] if ours else state)
            self._on_device, self._on_host = on_device, set(super().residuals)

    def _select(
        self,
        key: Key,
        tensor: Any,
        rules: Any,
        changes: _Changes,
        tied: dict[Hashable, _Selected] | None,
    ) -> Any:
        """What the host encodes in place of `tensor`. Without `tied`, the host must select, as it
        does for a difference."""
        residual = self._on_device.get(key)
        dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided
        usable = dense and tensor.is_floating_point() and tensor.numel() > 0
        if residual is not None and not (
            usable
            and (tensor.shape, working_dtype(tensor.dtype)) == (residual.shape, residual.dtype)
        ):
            raise gw.InputError(
                f"the residual is for a dense {residual.dtype} tensor of shape "
                f"{tuple(residual.shape)}, which this is not; reset() its name to start afresh"
            ).at(key)
        if not usable or key in self._on_host:
            changes.hosted.add(key)
            return tensor
        codec = gw.codec_for(rules, str(key), tuple(tensor.shape), numpy_dtype(tensor.dtype))
        selects = not codec.transform and getattr(codec.selector, "name", None) == "topk"
        selects = selects and tied is not None
        if not selects and self.error_feedback and not (codec.is_exact and residual is None):
            changes.hosted.add(key)
        # The host refuses or keeps non-finite values, as `nonfinite` says.
        if (not selects and residual is None) or not all_finite([tensor]):
            return tensor
        x = tensor.to(working_dtype(tensor.dtype), copy=True, memory_format=torch.contiguous_format)
        if residual is not None:
            x = _saturated(x.add_(residual.to(x.device) * self.decay), x.dtype)
        if self.error_feedback:
            changes.residuals[key] = x if selects else None
        if not selects or tied is None:
            return _saturated(x, tensor.dtype)
        # Tied weights get the same survivors, which the host then rounds alike.
        memory = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if (first := tied.get(memory)) and first.codec == codec and first.x.equal(x):
            return first.survivors
        indices = select(x, codec.selector)
        survivors = gw.Sparse(indices, _saturated(x.view(-1)[indices], tensor.dtype), x.shape)
        tied[memory] = _Selected(codec, x, survivors)
        return survivors

    def _subtract(self, data: bytes, like: Any, changes: _Changes) -> None:
        for key, part in _items(
            gw.decode(data, like=like, dense=False, flat=True, threads=self.threads)
        ):
            if (x := changes.residuals.get(key)) is not None:
                if isinstance(part, gw.Sparse):
                    x.view(-1).index_add_(0, part.indices, -part.values.to(x.dtype))
                else:
                    x.sub_(part.to(x.dtype))


def _saturated(values: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return values.clamp_(-largest, largest).to(dtype)


def _items(tensors: Any) -> Iterable[tuple[Key, Any]]:
    if isinstance(tensors, Mapping):
        return tensors.items()
    return enumerate(tensors if isinstance(tensors, list | tuple) else [tensors])


def _packed(like: Any, tensors: dict[Key, Any]) -> Any:
    if isinstance(like, Mapping):
        return tensors
    return list(tensors.values()) if isinstance(like, list | tuple) else tensors[0]
