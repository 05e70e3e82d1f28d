"""Which format reads a file, by its contents, and which writes one, by its name."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from ..errors import Failure, damaged, errors_about
from ..files import File, open_input
from . import message_file, numpy_files, safetensors_file, torch_file
from .checkpoint import Checkpoint
from .detect import UNREADABLE, detect_format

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


def _read(file: File, no_limits: bool) -> Checkpoint:
    match kind := detect_format(file):
        case "safetensors":
            return safetensors_file.read(file)
        case "npy":
            return numpy_files.read_npy(file)
        case "npz":
            return numpy_files.read_npz(file)
        case "torch":
            return torch_file.read(file)
        case "gradwire":
            return message_file.read(file, no_limits)
        case "broken zip":
            raise damaged("the file starts as an .npz or a torch checkpoint, but is cut or damaged")
        case "empty":
            raise Failure("the file is empty")
    raise Failure(UNREADABLE.get(kind, "not a safetensors, .npy, .npz, torch or gradwire file"))


@contextmanager
def open_checkpoint(path: str, no_limits: bool = False) -> Iterator[Checkpoint]:
    """An error in the block names the file opened last, unless reading another one raised it."""
    with open_input(path) as file:
        tensors = _read(file, no_limits)
        yield replace(tensors, fetch=errors_about(path)(tensors.fetch))


def open_base(path: str | None, no_limits: bool) -> AbstractContextManager[Checkpoint | None]:
    return nullcontext() if path is None else open_checkpoint(path, no_limits)


def format_for(path: str) -> str:
    if found := _SUFFIXES.get(os.path.splitext(path)[1].lower()):
        return found
    why = "end it in .safetensors, .npy, .npz or .pt, or pass --format"
    raise Failure(f"the name does not tell which format to write: {why}", source=path)
