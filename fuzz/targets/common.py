"""What the targets for messages share."""

import pickle
import zlib
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import gradwire as gw
from gradwire.format.coders import registry

from ..bases import case_for
from ..decoders import dtype_name, keyed

# Enough for segments that go to threads, and little enough to keep each input fast.
LIMITS = gw.Limits(max_bytes=1 << 18)
# So that short messages meet the other limits too.
TIGHT = gw.Limits(
    max_bytes=256,
    max_record_bytes=128,
    max_tensors=2,
    max_rank=2,
    max_layers=2,
    max_factor_rank=2,
    max_name_bytes=4,
    max_metadata_bytes=4,
)

Bits = dict[Any, tuple[str, tuple[int, ...], bytes]]


class Verbatim:
    """A plug-in that checks nothing, so that the package must."""

    name = "verbatim"

    def compress(self, data: bytes) -> bytes:
        return data

    def decompress(self, data: bytes, size: int) -> bytes:
        return data


def prepare(plug_in: bool = True) -> None:
    # Each input with an unknown coder would otherwise search the installed packages again.
    registry._installed = cache(registry._installed)
    if plug_in:
        gw.register_coder(Verbatim())


@lru_cache(4096)
def _decoded(base: bytes) -> Any:
    return gw.decode(base)


def arguments_for(data: bytes) -> dict[str, Any]:
    case, choice = case_for(data), zlib.adler32(data)
    return {
        "base": case.base and _decoded(case.base),
        "follows": case.state if choice % 31 else (None, "another state")[choice % 2],
        "limits": LIMITS if choice % 8 else TIGHT,
    }


def attempt(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The result, or the refusal. Any other exception is a finding."""
    try:
        return call(*arguments, **options)
    except gw.DecodeError as error:
        assert str(pickle.loads(pickle.dumps(error))) == str(error)
        return error


def refused(outcome: object) -> bool:
    return isinstance(outcome, gw.DecodeError)


def bits(decoded: Any) -> Bits:
    found = {}
    for key, tensor in keyed(decoded).items():
        array = tensor.to_dense() if isinstance(tensor, gw.Sparse) else tensor
        found[key] = dtype_name(array.dtype), array.shape, array.tobytes()
    return found
