"""The line protocol of spec/vectors/README.md."""

from typing import Any

from .limits import Limits
from .message import decode
from .refusals import Refusal


def answer(request_line: str) -> dict[str, Any]:
    """Give the reply to one request. A malformed request raises: it is the caller's bug."""
    words = dict(word.split("=", 1) for word in request_line.split())
    data = bytes.fromhex(words.pop("message"))
    base_hex = words.pop("base", None)
    state = bytes.fromhex(words.pop("state")) if "state" in words else None
    limits = Limits(**{name: int(value) for name, value in words.items()})
    try:
        # The base stands for tensors that the reader already holds, so the limits skip it.
        base = None if base_hex is None else decode(bytes.fromhex(base_hex))
        message = decode(data, base, limits, state)
    except Refusal as refusal:
        return {"error": refusal.error_class, "refusal": refusal.name}
    return {
        "structure": message.structure,
        "metadata": None if message.metadata is None else message.metadata.hex(),
        "tensors": [
            {
                "name": tensor.name.encode().hex(),
                "dtype": tensor.dtype,
                "shape": list(tensor.shape),
                "data": tensor.data.hex(),
            }
            for tensor in message.tensors
        ],
    }
