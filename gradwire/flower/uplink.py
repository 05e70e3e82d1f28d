"""From a client's trained model to a message, and from there to a model that the server trusts.

A float tensor with a lossy codec travels as its change from the model that the client was given.
Every other tensor travels whole and exact. Both sides can tell which is which, so nothing marks it.
"""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import msgpack
import numpy as np
from flwr.app import Context

import gradwire as gw

from . import state
from .protocol import FORGET, WHOLE, Instructions, Tensor, Tensors


def _wide(tensor: Tensor) -> np.dtype[Any]:
    return np.promote_types(tensor.dtype, np.float32)


def _lossy(model: Tensors, told: Instructions) -> dict[str, int]:
    return {name: n for name, n in zip(model, told.choices or [], strict=True) if n != WHOLE}


def _check_shapes(model: Tensors, shapes: Mapping[Any, tuple[int, ...]]) -> None:
    for name in (*model, *shapes):
        if name not in shapes or name not in model:
            why = "the reply lacks" if name in model else "the model does not have"
            raise gw.MismatchError(f"{why} this tensor").at(name)
        if shapes[name] != model[name].shape:
            found = f"expected the shape {model[name].shape}, found {shapes[name]}"
            raise gw.MismatchError(found).at(name)


def _encoder(lossy: Mapping[str, int], told: Instructions, node: int) -> gw.Encoder:
    rules = [gw.Rule(gw.Codec.parse(text), str(n)) for n, text in enumerate(told.codecs or [])]

    def rule(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> gw.Rule | str:
        return rules[lossy[name]] if name in lossy else "lossless"

    return gw.Encoder(
        rule,
        error_feedback=bool(told.decay),
        decay=told.decay or 0.0,
        # Clients that drew alike would all send the same positions.
        seed=None if told.seed is None else told.seed ^ node,
    )


def residual_bytes(model: Tensors, told: Instructions) -> int:
    lossy = _lossy(model, told) if told.decay else {}
    return sum(model[name].size * _wide(model[name]).itemsize for name in lossy)


def check_budgets(model: Tensors, told: Instructions) -> None:
    """A budget that the headers exceed would fail on every client, in every round."""
    lossy = _lossy(model, told)
    zeros = {name: np.zeros(t.shape, _wide(t)) if name in lossy else t for name, t in model.items()}
    _encoder(lossy, told, 0).prepare(zeros)


def encode_update(
    given: Tensors, trained: Tensors, told: Instructions, context: Context, request: str
) -> bytes:
    """`request` identifies the server's message. If it raises, the context is as it was."""
    _check_shapes(given, {name: tensor.shape for name, tensor in trained.items()})
    lossy = {n: choice for n, choice in _lossy(given, told).items() if trained[n].dtype.kind == "f"}
    update = {name: trained[name] for name in given}
    for name, tensor in update.items():
        with np.errstate(all="ignore"):
            if name in lossy:
                change = tensor.astype(np.promote_types(tensor.dtype, _wide(given[name])))
                update[name] = np.asarray(change - given[name], _wide(given[name]))
        _check_finite(name, update[name], given[name])
    saved, digest = state.fields(context), _digest(request, update)
    # Encoding a retry afresh would add to the update the residual that this same update left.
    if saved.get("update") == digest and saved["reply"]:
        return bytes(saved["reply"])
    encoder = _encoder(lossy, told, context.node_id)
    # The residuals of one model mean nothing for a model of other tensors.
    layout = msgpack.packb([(name, update[name].shape, update[name].dtype.str) for name in lossy])
    if saved.get("layout") == layout and told.decay != FORGET:
        encoder.load_state_dict(msgpack.unpackb(saved["encoder"]))
    data = encoder.encode(update)
    packed, copy = msgpack.packb(encoder.state_dict()), state.copy_bytes(context)
    # The server's own check cannot know the size of the warm starts.
    state.check_size(len(packed), copy)
    # A reply that is mostly exact tensors would weigh down a context that Flower often moves.
    kept = data if len(data) <= min(len(packed), state.MAX_BYTES - len(packed) - copy) else b""
    state.update(context, layout=layout, encoder=packed, update=digest, reply=kept)
    return data


def _digest(request: str, update: Tensors) -> bytes:
    hasher = sha256(request.encode())
    for tensor in update.values():
        hasher.update(np.ascontiguousarray(tensor).view(np.uint8).data)
    return hasher.digest()


def decode_update(data: bytes, model: Tensors, given: Tensors, told: Instructions) -> Tensors:
    """`given` is the client's copy of `model`: the same, unless the downlink is lossy."""
    lifted = {"max_tensors": len(model) + 1, "max_name_bytes": 1 << 16}
    found = gw.inspect(data, limits=gw.Limits(**lifted))
    if found.structure != "mapping":
        raise gw.MismatchError(f"expected a mapping, but the message holds a {found.structure}")
    # The shapes are checked before anything is allocated, and they are the limit after that.
    _check_shapes(model, {tensor.name: tensor.shape for tensor in found.tensors})
    update = gw.decode(data, limits=gw.Limits(**lifted, max_bytes=1 << 63))
    lossy = _lossy(model, told)
    changes = {name for name in lossy if update[name].dtype.kind == "f"}
    return _restore(update, changes, model, given)


def check_plain(trained: Tensors, model: Tensors, given: Tensors) -> Tensors:
    """For the reply of a client that has no mod."""
    _check_shapes(model, {name: tensor.shape for name, tensor in trained.items()})
    return _restore(trained, set(), model, given)


def _restore(update: Tensors, changes: set[str], model: Tensors, given: Tensors) -> Tensors:
    restored = {}
    for name, own in model.items():
        tensor = update[name]
        # Flower's arrays lose the dtypes that NumPy lacks, and gradwire has no long double.
        if tensor.dtype.char not in ("FD" if own.dtype.kind == "c" else "?bBhHiIlLqQefd"):
            raise gw.MismatchError(f"expected {own.dtype}, found {tensor.dtype}").at(name)
        with np.errstate(all="ignore"):
            if name in changes:
                tensor = (own.astype(_wide(own)) + tensor).astype(own.dtype)
            elif tensor.dtype.kind == own.dtype.kind == "f":
                # FedAvg sums in the dtype of the first reply, so a narrow one would round them all.
                tensor = tensor.astype(np.promote_types(tensor.dtype, own.dtype), copy=False)
                if given[name] is not own:
                    # Otherwise what the downlink has not yet delivered would be lost for good.
                    tensor = np.where(own == given[name], tensor, tensor - given[name] + own)
        _check_finite(name, tensor, own)
        restored[name] = tensor
    return restored


def _check_finite(name: str, tensor: Tensor, own: Tensor) -> None:
    """In the model's dtype. A mask's infinities may come back, but only as they went."""
    if tensor.dtype.kind == own.dtype.kind == "f":
        with np.errstate(all="ignore"):
            tensor = tensor.astype(own.dtype, copy=False)
    if tensor.dtype.kind in "fc" and not (finite := np.isfinite(tensor)).all():
        as_given = (tensor == own) | np.isnan(own)
        if not (finite | as_given).all():
            raise gw.NonFiniteError("the trained model holds NaN or infinity").at(name)
