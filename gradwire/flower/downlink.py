"""The model on its way to the clients, as a series of differences.

The server and the clients hold one copy of the model, the same to the bit. Each new model is sent
as its difference from that copy, so what one step loses is still part of the next difference. A
client gets the steps that it has missed, or the whole copy if that is shorter. Each step names its
base by digest, so a client whose copy is wrong refuses it.
"""

from functools import partial
from hashlib import sha256
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context

import gradwire as gw

from . import state
from .choices import RuleMatcher
from .protocol import Tensors, log, to_record, to_tensors, wrap

_EXACT, _WHOLE = "exact", "whole"
# A client runs its server's code and takes its model at any size, with or without compression.
_NO_LIMITS = gw.Limits.unlimited()
_encode = partial(gw.encode, limits=_NO_LIMITS)


def _forms(tensors: Tensors) -> list[tuple[str, Any, tuple[int, ...]]]:
    return [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]


def _distance(a: Tensors, b: Tensors) -> float:
    return sum(float(np.square(np.subtract(a[name], b[name], dtype=float)).sum()) for name in a)


class Downlink:
    """The server's side. `client_model` is what the clients have after the last `publish`."""

    def __init__(self, codec: gw.CodecLike, seed: int | None) -> None:
        self.codec, self._seed, self._rules = codec, seed, RuleMatcher()
        self._published: Tensors = {}
        self._copy: Tensors = {}
        self._whole: bytes | None = None
        self._no_change: bytes | None = None
        self._exact = b""
        # The latest steps, the last of which leads to `_version`; and each client's version.
        self._steps: list[bytes] = []
        self._version = 0
        self._client_versions: dict[int, int] = {}
        self.client_model: Tensors = {}
        self.exact_at: list[int] = []

    def publish(self, model: Tensors, exact: set[str]) -> None:
        rules = self._rules.match(self.codec, model, exact)

        def codec(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> gw.Rule:
            return rules[name]

        rest = {name: tensor for name, tensor in model.items() if name not in exact}
        if not self._version or _forms(rest) != _forms(self._copy):
            # A codec that cannot serve this model should fail before any client has trained.
            _encode(rest, codec, base=rest)
            self._advance(rest, [])
        # A round's evaluation and the next round's training send the same model.
        elif not all(np.array_equal(rest[name], self._published[name]) for name in rest):
            self._step(rest, codec)
        self._published, self.client_model = rest, model | self._copy
        self.exact_at = [place for place, name in enumerate(model) if name in exact]
        self._exact = _encode({name: model[name] for name in model if name in exact})

    def _step(self, model: Tensors, codec: gw.CodecLike) -> None:
        seed = None if self._seed is None else self._seed + self._version
        step = _encode(model, codec, base=self._copy, seed=seed)
        copy = gw.decode(step, base=self._copy, like=model)
        # A codec whose error exceeds its input, such as randk, would drive the copy ever further.
        if _distance(copy, model) > _distance(self._copy, model):
            log.warning("The downlink's codec made the model worse, so this step is sent lossless")
            step, copy = _encode(model, base=self._copy), model
        self._advance(copy, [*self._steps, step])

    def _advance(self, copy: Tensors, steps: list[bytes]) -> None:
        self._copy, self._steps, self._whole, self._no_change = copy, steps, None, None
        self._version += 1
        # A longer history would cost more to send than the copy.
        excess = sum(map(len, steps)) - sum(tensor.nbytes for tensor in copy.values())
        while excess > 0:
            excess -= len(steps.pop(0))

    def record_for(self, node: int) -> ArrayRecord:
        """Until the node confirms it, nothing is known of what the node holds."""
        behind = self._version - self._client_versions.pop(node, -1)
        parts = {_EXACT: self._exact} if self.exact_at else {}
        if behind <= len(self._steps):
            missed = self._steps[len(self._steps) - behind :] or [self._empty_step()]
            if behind <= 1 or sum(map(len, missed)) < len(self._whole_copy()):
                return wrap(parts | {str(n): step for n, step in enumerate(missed)})
        return wrap(parts | {_WHOLE: self._whole_copy()})

    def confirm(self, node: int) -> None:
        self._client_versions[node] = self._version

    def forget_clients(self) -> None:
        self._client_versions = {}

    def _empty_step(self) -> bytes:
        """Its digest stops a client whose context went back in time from using an old copy."""
        self._no_change = self._no_change or _encode(self._copy, base=self._copy)
        return self._no_change

    def _whole_copy(self) -> bytes:
        self._whole = self._whole or _encode(self._copy)
        return self._whole


def receive(record: ArrayRecord, exact_at: list[int], context: Context) -> Tensors:
    """The client's side: brings the copy in its context up to date, and gives the whole model."""
    parts = {key: array.data for key, array in record.items()}
    exact = gw.decode(parts.pop(_EXACT), flat=True, limits=_NO_LIMITS) if exact_at else {}
    if _WHOLE in parts:
        copy = gw.decode(parts.pop(_WHOLE), flat=True, limits=_NO_LIMITS)
    elif state.COPY in context.state:
        copy = to_tensors(context.state.array_records[state.COPY])
    else:
        raise gw.MismatchError("this client has lost its copy of the model, and will be sent one")
    steps = [parts[key] for key in sorted(parts, key=int)]
    digest = sha256(b"".join(steps)).digest()
    # A message that is tried again finds its steps already taken.
    for step in steps if digest != state.fields(context).get("steps") else ():
        copy = gw.decode(step, base=copy, like=copy)
    context.state[state.COPY] = to_record(copy)
    state.update(context, steps=digest)
    items = list(copy.items())
    for place, item in zip(exact_at, exact.items(), strict=True):
        items.insert(place, item)
    return dict(items)
