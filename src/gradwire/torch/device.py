"""`DeviceEncoder`: error feedback and top-k selection where the tensor lives.

Only the survivors cross to the host. They go through the ordinary encoder as a `Sparse`, under the
same codec, whose selector then keeps them all. What the message decodes to is taken off the
residual on the device, so quantization error is fed back too.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

import gradwire as gw

from .rules import Schedule, codec_for
from .selection import select
from .totals import all_finite, working_dtype

Key = str | int
_STATE_VERSION = 1


@dataclass
class _Changes:
    """What committing a message does. A residual of None has moved to the host."""

    residuals: dict[Key, Tensor | None] = field(default_factory=dict)
    hosted: set[Key] = field(default_factory=set)


class DeviceEncoder(gw.Encoder):
    """An `Encoder` that keeps the residuals of `topk` codecs on each torch tensor's own device.

    Other codecs, `topk` after a transform, and other kinds of array go through the host as usual.
    The squares in `stats` cover only the entries that reached the host.
    """

    def __init__(self, codec: Schedule, **options: Any) -> None:
        super().__init__(codec, **options)
        self._on_device: dict[Key, Tensor] = {}
        # A tensor whose residual is on the host stays there, whatever its codec becomes.
        self._on_host: set[Key] = set()
        self._changes: WeakKeyDictionary[gw.Pending, _Changes] = WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        # A copy could not commit the messages that this encoder has prepared.
        return self.__dict__ | {"_changes": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_changes": WeakKeyDictionary()}

    @property
    def residuals(self) -> dict[Key, Any]:
        """A copy of each residual: a torch tensor for those that are kept on a device."""
        return super().residuals | {key: kept.clone() for key, kept in self._on_device.items()}

    def prepare(
        self,
        tensors: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        version: int | None = None,
    ) -> gw.Pending:
        rules, changes = self.rules, _Changes()
        with torch.no_grad():
            sent = {key: self._reduce(key, one, rules, changes) for key, one in _items(tensors)}
            pending = super().prepare(_shaped(tensors, sent), metadata=metadata, version=version)
            if any(x is not None for x in changes.residuals.values()):
                self._subtract(pending.data, _shaped(tensors, sent), changes)
        self._changes[pending] = changes
        return pending

    def commit(self, *prepared: gw.Pending) -> None:
        super().commit(*prepared)
        for one in prepared if all(one.finite for one in prepared) else ():
            changes = self._changes.pop(one)
            self._on_host |= changes.hosted
            for key, residual in changes.residuals.items():
                if residual is None:
                    self._on_device.pop(key, None)
                else:
                    self._on_device[key] = residual
        # The host's residuals for the survivors are already part of those on the device.
        super().reset(self._on_device)

    def reset(self, names: Iterable[Key] | Key | None = None) -> None:
        keys: Any = [names] if isinstance(names, str | int) else names
        keys = list(keys) if isinstance(keys, Iterable) else keys
        super().reset(keys)
        for key in [*self._on_device, *self._on_host] if keys is None else keys:
            self._on_device.pop(key, None)
            self._on_host.discard(key)

    def state_dict(self) -> dict[str, Any]:
        kept = {key: residual.to("cpu", copy=True) for key, residual in self._on_device.items()}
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
        super().load_state_dict(state["host"] if ours else state)
        self._on_device = {key: residual.clone() for key, residual in kept.items()}
        self._on_host = set(super().residuals)

    def _reduce(self, key: Key, tensor: Any, rules: Any, changes: _Changes) -> Any:
        """What the host encodes in place of `tensor`."""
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
        codec = codec_for(rules, str(key), tensor)
        selects = not codec.transform and getattr(codec.selector, "name", None) == "topk"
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
        if not selects:
            return _saturated(x, tensor.dtype)
        indices = select(x, codec.selector)
        return gw.Sparse(indices, _saturated(x.view(-1)[indices], tensor.dtype), x.shape)

    def _subtract(self, data: bytes, like: Any, changes: _Changes) -> None:
        for key, part in _items(gw.decode(data, like=like, dense=False, threads=self.threads)):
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


def _shaped(like: Any, tensors: dict[Key, Any]) -> Any:
    if isinstance(like, Mapping):
        return tensors
    return list(tensors.values()) if isinstance(like, list | tuple) else tensors[0]
