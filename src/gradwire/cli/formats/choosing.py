"""Which format reads a file, by its contents, and which writes one, by its name."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import gradwire as gw

from ..failures import Failure, blaming, damaged
from ..files import File, mapped, open_input
from ..messages import limits_for, metadata_of
from . import numpy_files, safetensors_file, torch_file
from .checkpoint import Array, Checkpoint
from .sniffing import sniff

WRITERS: dict[str, Callable[[File, Checkpoint], None]] = {
    "safetensors": safetensors_file.write,
    "npy": numpy_files.write_npy,
    "npz": numpy_files.write_npz,
    "torch": torch_file.write,
}
_SUFFIXES = {
    **{f".{name}": name for name in ("safetensors", "npy", "npz")},
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".bin"), "torch"),
}
_WHY_NOT = {
    "pickle": "the file is a Python pickle, which gradwire never loads",
    "TorchScript": "the file is a TorchScript program: save its state_dict() instead",
    "git-lfs": "the file is only a Git LFS pointer: fetch its contents with `git lfs pull`",
    "empty": "the file is empty",
    "unknown": "not a safetensors, .npy, .npz, torch or gradwire file",
    **{kind: f"{kind} files are not read: convert it to safetensors" for kind in ("HDF5", "GGUF")},
    **{
        kind: f"the file is compressed: unpack it first, or pipe it in from `{kind} -dc`"
        for kind in ("gzip", "zstd", "xz", "bzip2")
    },
}


def _read_message(file: File, no_limits: bool) -> Checkpoint:
    data, limits = mapped(file), limits_for(file, no_limits)
    info = gw.inspect(data, limits=limits)
    if info.base_digest:
        raise Failure("the message is a difference, not whole tensors: decode it first")
    return Checkpoint.holding(gw.decode(data, limits=limits), metadata_of(info) or {})


def _read(file: File, no_limits: bool) -> Checkpoint:
    match kind := sniff(file):
        case "safetensors":
            return safetensors_file.read(file)
        case "npy":
            return numpy_files.read_npy(file)
        case "npz":
            return numpy_files.read_npz(file)
        case "torch":
            return torch_file.read(file)
        case "gradwire":
            return _read_message(file, no_limits)
        case "broken zip":
            raise damaged("the file starts as an .npz or a torch checkpoint, but is cut or damaged")
    raise Failure(_WHY_NOT[kind])


@contextmanager
def open_checkpoint(path: str, no_limits: bool = False) -> Iterator[Checkpoint]:
    with open_input(path) as file:
        with blaming(path):
            tensors = _read(file, no_limits)

        def fetch(name: str) -> Array:
            with blaming(path):
                return tensors.fetch(name)

        yield replace(tensors, fetch=fetch)


@contextmanager
def open_base(path: str | None, no_limits: bool = False) -> Iterator[Any]:
    """What the library takes as `base=`."""
    if path is None:
        yield None
        return
    with open_checkpoint(path, no_limits) as tensors:
        yield tensors.structured()


def format_for(path: str) -> str:
    if found := _SUFFIXES.get(os.path.splitext(path)[1].lower()):
        return found
    why = "end it in .safetensors, .npy, .npz or .pt, or pass --format"
    raise Failure(f"the name does not tell which format to write: {why}", source=path)
