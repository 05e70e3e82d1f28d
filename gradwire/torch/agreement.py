"""What the ranks must agree on, and the one error that all raise when they do not, or one fails.

Each rank states its facts: its step, its tensors' shapes, and whatever else gives the bytes their
meaning. Only their fingerprint travels, until two fingerprints differ.
"""

import json
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any, TypeAlias

import torch
from torch import Tensor

import gradwire as gw

# JSON values under plural nouns. A dict among them has an item for each tensor.
Facts: TypeAlias = Mapping[str, Any]

# The one fact that ranks can settle among themselves.
ORDERS = "orders"

_ERROR_FIELDS = ("tensor", "offset", "argument", "minimum", "refusal", "limit", "needed")
_SAME_STEP = "restore every rank from the same step, and make the same calls on each"
_HINTS = {
    "steps": _SAME_STEP,
    "shards": "group must join the ranks that hold the same shard, one from each island",
    "places in their groups": "every rank's group must have the same islands, in the same order",
    "encoders' steps": f"{_SAME_STEP}, with one Encoder for each group",
    "shared weights": f"{_SAME_STEP}; on mixed hardware, use the default outer optimizer",
    "places in the call": "a call was interrupted or repeated on only some ranks",
}


class OrdersDiffer(Exception):
    """The ranks agree on everything but `ORDERS`. `args` has each rank's order."""


def fingerprint(facts: Facts) -> int:
    text = json.dumps(facts, sort_keys=True).encode()
    return int.from_bytes(blake2b(text, digest_size=7).digest())


def dtype_and_shape(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"


def flat_bytes(tensor: Tensor) -> Tensor:
    """In logical order. They are a view of the tensor if it is contiguous."""
    flat = tensor.detach().to_dense().resolve_conj().reshape(-1)
    # One element counts as contiguous at any stride, but cannot be viewed as bytes.
    flat = flat if flat.stride(0) == 1 else flat.new_empty(len(flat)).copy_(flat)
    return flat.view(torch.uint8)


def checksum(tensor: Tensor) -> int:
    """The sum of a tensor's words: one pass on its own device, with the same result on any."""
    if tensor.dtype == torch.float32 and not tensor.is_sparse:
        words = tensor.view(torch.int32)
    else:
        words = flat_bytes(tensor)
        words = words.view(torch.int32) if tensor.itemsize >= 4 and len(words) else words
    return int(words.sum(dtype=torch.int32))


def report(error: Exception | None, facts: Facts | None) -> bytes:
    """What one rank tells the others after a failure. `facts` is None if they are not in doubt."""
    return json.dumps({"error": error and _as_json(error), "facts": facts}, default=int).encode()


def common_error(reports: Sequence[bytes]) -> Exception:
    """Every rank derives the same from the same reports, so all take the same `except` branch."""
    parsed = [json.loads(one) for one in reports]
    # A disagreement comes first, since it may be what made a rank fail.
    if all(facts := [one["facts"] for one in parsed]):
        return _disagreement(facts)
    errors = [_from_json(rank, *one["error"]) for rank, one in enumerate(parsed) if one["error"]]
    # Overflow is routine under loss scaling, and must not hide a real fault on another rank.
    return min(errors, key=lambda error: isinstance(error, gw.NonFiniteError))


def _as_json(error: Exception) -> tuple[str, str, dict[str, Any]]:
    """Its class among gradwire's, its reason and its fields."""
    name = type(error).__name__
    if not isinstance(error, gw.GradwireError):
        return "GradwireError", f"{name}: {error}", {}
    fields = {field: getattr(error, field) for field in _ERROR_FIELDS if hasattr(error, field)}
    if name in gw.__all__ and getattr(gw, name) is type(error):
        return name, error.reason, fields
    return "GradwireError", f"{name}: {error.reason}", fields


def _from_json(rank: int, kind: str, reason: str, fields: dict[str, Any]) -> Exception:
    error: Exception = getattr(gw, kind)(f"rank {rank}: {reason}")
    vars(error).update(fields)
    return error


def _disagreement(facts: list[Facts]) -> Exception:
    for topic, first in facts[0].items():
        for rank, theirs in enumerate(facts):
            if topic != ORDERS and (other := theirs.get(topic)) != first:
                return _mismatch(topic, first, rank, other)
    return OrdersDiffer(*(one[ORDERS] for one in facts))


def _mismatch(topic: str, first: Any, rank: int, other: Any) -> gw.MismatchError:
    name = None
    if isinstance(first, dict) and isinstance(other, dict):
        name = next(name for name in first | other if first.get(name) != other.get(name))
        first, other = (one.get(name, "no such tensor") for one in (first, other))
    found = f"rank 0 has {first!s:.200}, and rank {rank} has {other!s:.200}"
    hint = f"; {_HINTS[topic]}" if topic in _HINTS else ""
    return gw.MismatchError(f"the ranks' {topic} differ: {found}{hint}").at(name)
