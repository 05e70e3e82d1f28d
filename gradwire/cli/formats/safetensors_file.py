"""Safetensors: a length, a JSON header, and the tensors' bytes end to end.

The safetensors package writes only tensors that are all in memory, and reads float8 only with
torch. So the format is read and written here, and the tests hold it to that package.
"""

import json
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import Failure, damaged
from ..files import File, length_of
from . import packed
from .checkpoint import Array, Checkpoint, TensorSpec

_DTYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "C64": "complex64", "BOOL": "bool"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
    **{"F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn"},
    **{"F6_E2M3": "float6_e2m3fn", "F6_E3M2": "float6_e3m2fn"},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_PAIRS = "float4_e2m1fn_x2"
_CODES = {dtype: code for code, dtype in _DTYPES.items()} | {_PAIRS: "F4"}
_METADATA = "__metadata__"
# The format's own cap.
_MAX_HEADER_BYTES = 100_000_000


def read(file: File) -> Checkpoint:
    specs, starts, metadata = _read_header(file)

    def fetch(name: str) -> Array:
        file.seek(starts[name])
        data = np.empty(packed.stored_size(specs[name]), np.uint8)
        if file.readinto(data) != data.size:  # type: ignore[attr-defined]
            raise damaged("the file ends in the middle of a tensor")
        return _tensor(data, specs[name])

    return Checkpoint(specs, fetch, metadata=metadata)


@contextmanager
def mapped(file: File, writable: bool = False) -> Iterator[Checkpoint]:
    """Tensors that are views of the file, but for those that are unpacked, and then put back."""
    specs, starts, metadata = _read_header(file)
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    memory = mmap.mmap(file.fileno(), 0, access=access)
    whole = np.frombuffer(memory, np.uint8)
    stored = {name: whole[starts[name] :][: packed.stored_size(specs[name])] for name in specs}
    tensors = {name: _tensor(stored[name], spec) for name, spec in specs.items()}
    yield Checkpoint(specs, tensors.__getitem__, metadata=metadata)
    if writable:
        for name, spec in specs.items():
            if spec.dtype_name in packed.BITS:
                stored[name][:] = packed.pack(name, tensors[name], spec)
        memory.flush()


def _tensor(data: Array, spec: TensorSpec) -> Array:
    try:
        return packed.unpack(data, spec).view(spec.dtype).reshape(spec.shape)
    except ValueError:
        raise damaged(f"no array has the shape {spec.shape}") from None


def _read_header(file: File) -> tuple[dict[str, TensorSpec], dict[str, int], dict[str, Any]]:
    """Each tensor's form and place in the file, and the metadata of a `Checkpoint`."""
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if length > min(_MAX_HEADER_BYTES, length_of(file) - 8):
        raise damaged(f"the safetensors header claims {length:,} bytes: the file is cut or damaged")
    try:
        header = json.loads(file.read(length).decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(f"the safetensors header is not valid JSON: {error}") from None
    metadata = header.pop(_METADATA, None)
    if metadata is not None and not is_text_map(metadata):
        raise damaged(f"the safetensors header's {_METADATA} is not a map of text to text")
    specs, starts = {}, {}
    for name, entry in header.items():
        specs[name], starts[name] = _entry(name, entry)
    _check_cover(specs, starts, length_of(file) - 8 - length)
    starts = {name: 8 + length + start for name, start in starts.items()}
    return specs, starts, {"safetensors": metadata} if metadata else {}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise damaged(f"the safetensors header has {key!r} twice")
        found[key] = value
    return found


def is_text_map(value: object) -> bool:
    return isinstance(value, dict) and all(type(x) is str for x in (*value, *value.values()))


def _entry(name: str, entry: object) -> tuple[TensorSpec, int]:
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [start, end]} if all(
            type(n) is int and 0 <= n < 1 << 63 for n in (*shape, start, end)
        ):
            if code not in _DTYPES:
                raise Failure(f"tensor {name!r} has the dtype {code!r}, which gradwire lacks")
            spec = TensorSpec.named(_DTYPES[code], tuple(shape))
            if code == "F4" and shape and shape[-1] % 2 == 0:
                spec = TensorSpec.named(_PAIRS, (*shape[:-1], shape[-1] // 2))
            if len(shape) > 64 or packed.stored_bits(spec) != 8 * (end - start):
                raise damaged(f"the shape of tensor {name!r} does not fit its {end - start} bytes")
            return spec, start
    raise damaged(f"the safetensors header's entry for {name!r} is malformed")


def _check_cover(specs: dict[str, TensorSpec], starts: dict[str, int], available: int) -> None:
    end = 0
    for name in sorted(specs, key=lambda name: (starts[name], specs[name].size)):
        if starts[name] != end:
            raise damaged(f"tensor {name!r} overlaps another, or follows a gap")
        end += packed.stored_size(specs[name])
    if end != available:
        raise damaged(f"the header describes {end:,} bytes of tensors, and {available:,} follow it")


def write(file: File, tensors: Checkpoint) -> None:
    specs = tensors.specs
    if _METADATA in specs:
        raise Failure(f"safetensors reserves the name {_METADATA!r}: write .npz or .pt")
    # Wider elements lie first, so that each tensor is aligned for readers that map the file.
    starts, end = {}, 0
    for name in sorted(specs, key=lambda name: -specs[name].dtype.itemsize):
        starts[name], end = end, end + packed.stored_size(specs[name])
    metadata = tensors.metadata.get("safetensors")
    header: dict[str, Any] = {_METADATA: metadata} if is_text_map(metadata) else {}
    for name, spec in specs.items():
        span = starts[name], starts[name] + packed.stored_size(spec)
        header[name] = {**_described(name, spec), "data_offsets": span}
    try:
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError:
        raise damaged("a name or the metadata is not valid Unicode") from None
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in specs:
        file.seek(8 + len(text) + starts[name])
        file.write(packed.pack(name, tensors[name], specs[name]).data)


def _described(name: str, spec: TensorSpec) -> dict[str, Any]:
    dtype, shape = spec.dtype_name, spec.shape
    if dtype not in _CODES:
        others = ".npz or .pt" if dtype == "complex128" else ".pt"
        raise Failure(f"safetensors has no {dtype} for {name!r}: write {others}")
    if packed.stored_bits(spec) % 8 or (dtype == _PAIRS and not shape):
        raise Failure(f"safetensors cannot pack {name!r}, a {dtype} of shape {shape}, into bytes")
    if dtype == _PAIRS:
        shape = (*shape[:-1], 2 * shape[-1])
    return {"dtype": _CODES[dtype], "shape": shape}
