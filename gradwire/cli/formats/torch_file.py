"""torch checkpoints, nested ones too. They are held in memory whole."""

import pickle
import re
import warnings
import zipfile
from typing import Any

import gradwire as gw

from ..errors import Failure, damaged, import_optional
from ..files import File
from ..text import say
from . import torch_metadata
from .checkpoint import Array, Checkpoint, TensorSpec
from .message_file import NO_LIMITS
from .torch_tree import Flattened, unflatten


def read(file: File) -> Checkpoint:
    torch = import_optional("torch", "reading a torch checkpoint")
    # Before 2.6, a crafted file could run code even with weights_only (CVE-2025-32434).
    if torch.__version__ < "2.6":
        raise Failure("reading a torch checkpoint safely needs torch 2.6 or later")
    _check_sums(file)
    root = _load(torch, file)
    flat = Flattened(torch, root)
    tree = torch_metadata.pack(flat.tree, prefer_deflated=flat.has_attributes)
    if tree is None and flat.has_attributes:
        flat = Flattened(torch, root, keep_attributes=False)
        tree = torch_metadata.pack(flat.tree, prefer_deflated=False)
    single = torch.is_tensor(root)
    tensors = {"0": root} if single else flat.tensors
    specs = {}
    for name, tensor in tensors.items():
        try:
            specs[name] = TensorSpec.named(str(tensor.dtype).removeprefix("torch."), tensor.shape)
        except (gw.InputError, RuntimeError):
            raise Failure(f"{name!r} is a kind of {tensor.dtype} that gradwire lacks") from None

    def fetch(name: str) -> Array:
        return _converted(name, tensors[name], "numpy")  # type: ignore[no-any-return]

    refusal = None
    if flat.refusals:
        refusal = f"{flat.refusals[0]}, which a message cannot hold"
    elif tree is None:
        refusal = "the values that are not tensors do not fit in a message's metadata"
    metadata = {} if tree in (["tensor"], ["tensors", len(tensors)]) else {"torch": tree}
    structure = "tensor" if single else "mapping"
    return Checkpoint(specs, fetch, structure, metadata, refusal, flat.losses)


def _check_sums(file: File) -> None:
    """torch writes a CRC for each member, and may load one that fails it."""
    if file.read(2) == b"PK":
        try:
            with zipfile.ZipFile(file) as archive:
                # They are zero if the writer had turned them off.
                for member in (member for member in archive.infolist() if member.CRC):
                    with archive.open(member) as stream:
                        while stream.read(1 << 22):
                            pass
        except Exception as error:
            raise damaged(f"the torch checkpoint is damaged: {error}") from None
    file.seek(0)


def _load(torch: Any, file: File) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        if found and isinstance(error, pickle.UnpicklingError):
            why = "which gradwire never loads: save only tensors, such as model.state_dict()"
            raise Failure(f"the checkpoint holds a pickled {found[1]}, {why}") from None
        # Every pickle of protocol 4 or 5 has this opcode, which weights_only lacks.
        if f"Unsupported operand {pickle.FRAME[0]}" in str(error):
            why = "torch cannot read it safely: save it with the default pickle_protocol"
            raise Failure(f"the checkpoint is a pickle of protocol 4 or later, so {why}") from None
        # torch's advice to load without weights_only is not passed on.
        why = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise damaged(f"torch cannot load the checkpoint: {why or type(error).__name__}") from None


def _converted(name: str, tensor: Any, framework: str) -> Any:
    """The library knows every dtype and layout of both frameworks, and checks sparse indices."""
    return gw.decode(gw.encode({name: tensor}, "raw"), framework=framework, limits=NO_LIMITS)[name]


def write(file: File, tensors: Checkpoint) -> None:
    torch = import_optional("torch", "writing a torch checkpoint")
    flat = {name: _converted(name, tensors[name], "torch") for name in tensors}
    root: Any = flat
    if tensors.structure != "mapping":
        root = list(flat.values()) if tensors.structure == "list" else flat["0"]
    if tensors.structure != "list" and "torch" in tensors.metadata:
        try:
            root = unflatten(torch, torch_metadata.unpack(tensors.metadata["torch"]), flat)
        except ValueError as error:
            say(f"note: the checkpoint is written flat, since its outline does not fit: {error}")
    try:
        torch.save(root, file)
    except RuntimeError as error:  # How torch reports a failed write.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
