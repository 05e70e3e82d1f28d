"""Writing a Hugging Face folder. Every name in it comes from this program, none from a message."""

import os
from collections.abc import Iterable
from dataclasses import replace

from ..errors import Failure
from ..files import is_input
from ..staging import Staging
from . import model_folder, safetensors_file
from .checkpoint import Checkpoint
from .model_folder import Description


class FolderOutput:
    """Its other files stay. Not even `force` replaces one of `keep`."""

    def __init__(self, path: str, force: bool, keep: Iterable[str | None]) -> None:
        self.label, self._force, self._keep = path, force, list(keep)
        self._folder = os.path.realpath(path)
        if path == "-" or (os.path.exists(self._folder) and not os.path.isdir(self._folder)):
            raise Failure(f"the output {path!r} is not a folder")
        if not os.path.isdir(os.path.dirname(self._folder)):
            raise Failure("there is no such folder", source=os.path.dirname(path.rstrip(os.sep)))

    def refuse_inputs(self, inputs: Iterable[str | None]) -> None:
        self._keep += inputs

    def write(self, tensors: Checkpoint) -> None:
        described, staging = Description.of(tensors.files), Staging(self._folder, "")
        metadata = {"safetensors": described.metadata} | tensors.metadata
        shards = model_folder.cut_shards(tensors.specs, described.stem)
        with staging.folder_made(), staging.turn():
            held = model_folder.read_companions(self._folder)
            files = {name: x for name, x in described.companions.items() if held.get(name) != x}
            old = model_folder.weights_files(self._folder, described.stem)
            self._check_replaced([*old, *held.keys() & files.keys()])
            for name, names in shards.items():
                specs = {one: tensors.specs[one] for one in names}
                with open(staging.path(name), "wb") as file:
                    safetensors_file.write(file, replace(tensors, specs=specs, metadata=metadata))
            index = {}
            if len(shards) > 1:
                index_name = model_folder.index_name(described.stem)
                index = {index_name: model_folder.index_of(shards, tensors.specs)}
            for name, data in (files | index).items():
                staging.write(name, data)
            # A loader starts from the index, so that goes first and comes last.
            staging.commit(old, [*files, *shards, *index])

    def _check_replaced(self, names: list[str]) -> None:
        for path in (os.path.join(self.label, name) for name in names):
            if is_input(path, self._keep):
                raise Failure("the output would replace an input", source=path)
            if not self._force:
                raise Failure("the file exists: pass --force to replace it", source=path)
