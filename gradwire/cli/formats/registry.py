"""Which format reads a file, by its contents, and which writes one, by its name."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace

from ..errors import Failure, damaged, errors_about
from ..files import File, check_standard_streams, open_input
from . import message_file, model_folder, numpy_files, safetensors_file, torch_file
from .checkpoint import Checkpoint
from .detect import UNREADABLE, detect_format
from .model_folder import STEMS, Description

WRITERS: dict[str, Callable[[File, Checkpoint], None]] = {
    "safetensors": safetensors_file.write,
    "npy": numpy_files.write_npy,
    "npz": numpy_files.write_npz,
    "torch": torch_file.write,
}
FOLDER = "folder"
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
        case "index":
            raise Failure("the file is JSON: an index is read by its path, beside its shards")
        case "empty":
            raise Failure("the file is empty")
    raise Failure(UNREADABLE.get(kind, "not a safetensors, .npy, .npz, torch or gradwire file"))


@contextmanager
def open_checkpoint(path: str, no_limits: bool = False) -> Iterator[Checkpoint]:
    """An error in the block names the input opened last, unless reading another one raised it."""
    with ExitStack() as stack:

        def opened(shard: str) -> Checkpoint:
            return _read_file(stack.enter_context(open_input(shard)), shard, no_limits)

        is_folder = path != "-" and os.path.isdir(path)
        weights = model_folder.find_weights(path) if is_folder else path
        file = stack.enter_context(open_input(weights))
        kinds = ("index", "unknown") if weights.endswith(".index.json") else ("index",)
        if is_index := detect_format(file) in kinds and os.path.isfile(weights):
            tensors = _joined(model_folder.open_shards(weights, opened), weights)
        else:
            tensors = _read_file(file, weights, no_limits)
            tensors = _joined({weights: tensors}, weights) if is_folder else tensors
        check_standard_streams(tensors.paths if is_folder or is_index else ())
        with errors_about(path):
            yield tensors


def _read_file(file: File, path: str, no_limits: bool) -> Checkpoint:
    tensors = _read(file, no_limits)
    return replace(tensors, fetch=errors_about(path)(tensors.fetch), paths=[path])


def _joined(shards: dict[str, Checkpoint], weights: str) -> Checkpoint:
    """In the order of the names, so that it does not matter where the shards are cut."""
    folder, first = os.path.dirname(weights), next(iter(shards.values()))
    holders = {name: shard for shard in shards.values() for name in shard}
    stem = next((one for one in STEMS if os.path.basename(weights).startswith(one)), STEMS[0])
    metadata = first.metadata.get("safetensors", {"format": "pt"} if first.originals else None)
    companions = model_folder.read_companions(folder)
    others = [other for shard in shards.values() for other in shard.others]
    beside = [os.path.join(folder, name) for name in companions]
    return Checkpoint(
        {name: holders[name].specs[name] for name in sorted(holders)},
        lambda name: holders[name][name],
        refusal=f"a folder's weights are tensors, and {others[0]} is none" if others else None,
        others=others,
        files=Description(stem, metadata, companions).to_files(),
        paths=[weights, *beside, *(path for shard in shards.values() for path in shard.paths)],
    )


def open_base(path: str | None, no_limits: bool) -> AbstractContextManager[Checkpoint | None]:
    return nullcontext() if path is None else open_checkpoint(path, no_limits)


def format_for(path: str) -> str:
    if path.endswith(os.sep) or os.path.isdir(path):
        return FOLDER
    if found := _SUFFIXES.get(os.path.splitext(path)[1].lower()):
        return found
    why = "end it in .safetensors, .npy, .npz, .pt or / for a folder, or pass --format"
    raise Failure(f"the name does not tell which format to write: {why}", source=path)
