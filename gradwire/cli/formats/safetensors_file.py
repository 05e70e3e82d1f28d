"""Safetensors: a length, a JSON header, and the tensors' bytes end to end.

The safetensors package writes only tensors that are all in memory, and reads float8 only with
torch. So the format is read and written here, and the tests hold it to that package.
"""

import json
from typing import Any

import numpy as np

from ..errors import Failure, damaged
from ..files import File, length_of
from .checkpoint import Array, Checkpoint, TensorSpec

_DTYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "C64": "complex64", "BOOL": "bool"},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
# The format's own cap.
_MAX_HEADER_BYTES = 100_000_000


def read(file: File) -> Checkpoint:
    length = int.from_bytes(file.read(8), "little")
    if length > min(_MAX_HEADER_BYTES, length_of(file) - 8):
        raise damaged(f"the safetensors header claims {length:,} bytes: the file is cut or damaged")
    try:
        header = json.loads(file.read(length).decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(f"the safetensors header is not valid JSON: {error}") from None
    metadata = header.pop(_METADATA, None)
    if metadata is not None and not _is_text_map(metadata):
        raise damaged(f"the safetensors header's {_METADATA} is not a map of text to text")
    specs, starts = {}, {}
    for name, entry in header.items():
        specs[name], starts[name] = _entry(name, entry)
    _check_cover(specs, starts, length_of(file) - 8 - length)

    def fetch(name: str) -> Array:
        file.seek(8 + length + starts[name])
        spec, data = specs[name], np.empty(specs[name].nbytes, np.uint8)
        if file.readinto(data) != spec.nbytes:  # type: ignore[attr-defined]
            raise damaged("the file ends in the middle of a tensor")
        try:
            return data.view(spec.dtype).reshape(spec.shape)
        except ValueError:
            raise damaged(f"no array has the shape {spec.shape}") from None

    return Checkpoint(specs, fetch, metadata={"safetensors": metadata} if metadata else {})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise damaged(f"the safetensors header has {key!r} twice")
        found[key] = value
    return found


def _is_text_map(value: object) -> bool:
    return isinstance(value, dict) and all(type(x) is str for x in (*value, *value.values()))


def _entry(name: str, entry: object) -> tuple[TensorSpec, int]:
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [start, end]} if all(
            type(n) is int and 0 <= n < 1 << 63 for n in (*shape, start, end)
        ):
            if code not in _DTYPES:
                raise Failure(f"tensor {name!r} has the dtype {code!r}, which gradwire lacks")
            spec = TensorSpec.named(_DTYPES[code], tuple(shape))
            if len(shape) > 64 or spec.nbytes != end - start:
                raise damaged(f"the shape of tensor {name!r} does not fit its {end - start} bytes")
            return spec, start
    raise damaged(f"the safetensors header's entry for {name!r} is malformed")


def _check_cover(specs: dict[str, TensorSpec], starts: dict[str, int], available: int) -> None:
    end = 0
    for name in sorted(specs, key=lambda name: (starts[name], specs[name].nbytes)):
        if starts[name] != end:
            raise damaged(f"tensor {name!r} overlaps another, or follows a gap")
        end += specs[name].nbytes
    if end != available:
        raise damaged(f"the header describes {end:,} bytes of tensors, and {available:,} follow it")


def write(file: File, tensors: Checkpoint) -> None:
    specs = tensors.specs
    if _METADATA in specs:
        raise Failure(f"safetensors reserves the name {_METADATA!r}: write .npz or .pt")
    # Wider elements lie first, so that each tensor is aligned for readers that map the file.
    starts, end = {}, 0
    for name in sorted(specs, key=lambda name: -specs[name].dtype.itemsize):
        starts[name], end = end, end + specs[name].nbytes
    metadata = tensors.metadata.get("safetensors")
    header: dict[str, Any] = {_METADATA: metadata} if _is_text_map(metadata) else {}
    for name, spec in specs.items():
        if spec.dtype.name not in _CODES:
            raise Failure(f"safetensors has no {spec.dtype} for {name!r}: write .npz or .pt")
        span = starts[name], starts[name] + spec.nbytes
        header[name] = {"dtype": _CODES[spec.dtype.name], "shape": spec.shape, "data_offsets": span}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in specs:
        file.seek(8 + len(text) + starts[name])
        file.write(tensors[name].ravel().view(np.uint8).data)
