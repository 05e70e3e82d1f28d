"""Bring a file or a Hugging Face folder up to a store's newest revision."""

import argparse
import errno
import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

import gradwire as gw

from .. import options
from ..errors import Failure, as_failure
from ..formats import model_folder, safetensors_file
from ..formats.checkpoint import Array, Checkpoint, TensorSpec
from ..formats.model_folder import Description, Model
from ..progress import Progress
from ..staging import Staging
from ..text import counted, say, show, size

if TYPE_CHECKING:
    from gradwire.sync import Revision

_POLL_SECONDS = 0.5
_OTHER_FORMATS = (".npy", ".npz", ".pt", ".pth", ".ckpt", ".bin", ".gw", ".gguf")
_FORCE = "pass --force to replace it"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE", help=options.STORE_HELP)
    parser.add_argument("output", metavar="OUT", help="a .safetensors file, or else a folder")
    parser.add_argument(
        "--wait",
        type=_seconds,
        default=0,
        metavar="SECONDS",
        help="if there is nothing new, wait this long for a revision; inf is for ever",
    )
    parser.add_argument(
        "-f", "--force", action="store_true", help="replace weights that are another model's"
    )
    options.add(parser, "--storage-option", "--threads", "--quiet")


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if not math.isnan(seconds := float(text)) and seconds >= 0:
            return seconds
    raise argparse.ArgumentTypeError(f"expected a number of seconds, not {text!r}")


def run(args: argparse.Namespace) -> None:
    from gradwire.sync import latest  # Here, so that other commands do not pay for the import.

    pull, deadline = _Pull(args), time.monotonic() + args.wait
    held, changed = None, False
    with Progress("pulling", quiet=args.quiet):
        while True:
            newest = latest(args.store, storage_options=dict(args.storage_option))
            if newest and (held is None or newest.id != held.id):
                try:
                    held, changed = pull.to(newest)
                except gw.MismatchError:
                    # The tensors may have changed since the look at the store.
                    again = latest(args.store, storage_options=dict(args.storage_option))
                    if again and again.tensors != newest.tensors:
                        continue
                    raise
            if changed or (left := deadline - time.monotonic()) <= 0:
                break
            time.sleep(min(_POLL_SECONDS, left))
    if held is None:
        raise Failure("the store has no revision: check its name, or pass --wait")
    if not args.quiet:
        done = f"{counted(len(held.tensors), 'tensor')}, {size(sum(pull.read))} read"
        say(f"{args.output}: revision {held.number}, {done if changed else 'up to date'}")
    show(str(held.number))


class _Pull:
    """A copy of the output is patched, and then takes its place."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, path = args, args.output
        self.read: list[int] = []
        if path == "-" or (os.path.exists(path) and not os.path.isfile(path) ^ os.path.isdir(path)):
            raise Failure("the output must be a file or a folder, not a pipe or a device")
        suffix = "" if os.path.isdir(path) else os.path.splitext(path)[1].lower()
        if suffix in _OTHER_FORMATS:
            raise Failure("the output must be a .safetensors file or a folder", source=path)
        # The file's name, unless the output is a folder.
        self._file: str | None = None
        self._folder = os.path.realpath(path)
        if not os.path.isdir(os.path.dirname(self._folder)):
            raise Failure("there is no such folder", source=os.path.dirname(path))
        if os.path.isfile(path) or suffix == ".safetensors":
            self._folder, self._file = os.path.split(self._folder)
        self._staging = Staging(self._folder, self._file or "")

    def to(self, revision: "Revision") -> tuple["Revision", bool]:
        """Gives the revision that is then held, which may be newer, and whether files changed."""
        with self._staging.folder_made(), self._staging.turn():
            described = self._describe(revision)
            with self._open_old(revision, described.stem) as old:
                rewrite = not (old and revision.matches(old.tensors))
                rewrite = rewrite or bool(old and old.metadata != described.metadata)
                weights: list[str] = []
                if rewrite:
                    weights = self._stage(revision, described, old)
                    if (newest := self._update(weights)).id != revision.id:
                        before, revision, described = described, newest, self._describe(newest)
                        if described.metadata != before.metadata:
                            self._relabel(weights, described)
            return revision, self._commit(weights, described)

    def _describe(self, revision: "Revision") -> Description:
        described = Description.of(revision.read_files())
        return replace(described, companions={}) if self._file else described

    @contextmanager
    def _open_old(self, revision: "Revision", stem: str) -> Iterator[Model | None]:
        """What the output holds, if that is a version of the revision's model."""
        path, old = self._args.output, None
        with ExitStack() as stack:
            try:
                if self._file and os.path.exists(path):
                    old = Model({self._file: stack.enter_context(model_folder.open_mapped(path))})
                elif not self._file and self._old_weights(stem):
                    old = stack.enter_context(model_folder.open_folder(path, stem))
                if old and (difference := _difference(old.specs, revision)):
                    raise Failure(f"it is another model, since {difference}", source=path)
            except (Failure, FileNotFoundError) as error:
                if not self._args.force:
                    failure = as_failure(error)
                    raise Failure(f"{failure}; {_FORCE}", failure.code, failure.source) from None
                old = None
            yield old

    def _old_weights(self, stem: str) -> list[str]:
        return [] if self._file else model_folder.weights_files(self._folder, stem)

    def _stage(self, revision: "Revision", described: Description, old: Model | None) -> list[str]:
        """Writes the old weights, or zeros, under the new header. An index is the last file."""
        specs = old.specs if old else _specs(revision)
        needed = sum(spec.nbytes for spec in specs.values())
        if needed > shutil.disk_usage(self._folder).free:
            why = f"there is no room for the {size(needed)} of revision {revision.number}"
            raise OSError(errno.ENOSPC, why, self._args.output)
        if old:
            shards = {file: list(shard) for file, shard in old.shards.items()}
        elif self._file:
            shards = {self._file: list(specs)}
        else:
            shards = model_folder.cut_shards(specs, described.stem)

        def zeros(name: str) -> Array:
            return np.zeros(specs[name].shape, specs[name].dtype)

        fetch = old.tensors.__getitem__ if old else zeros
        for name, names in shards.items():
            self._write(name, Checkpoint({one: specs[one] for one in names}, fetch), described)
        if not (old.indexed if old else len(shards) > 1):
            return list(shards)
        index = model_folder.index_name(described.stem)
        if old:
            shutil.copyfile(os.path.join(self._folder, index), self._staging.path(index))
        else:
            self._staging.write(index, model_folder.index_of(shards, specs))
        return [*shards, index]

    def _write(self, name: str, tensors: Checkpoint, described: Description) -> None:
        metadata = {"safetensors": described.metadata}
        with open(self._staging.path(name), "wb") as file:
            safetensors_file.write(file, replace(tensors, metadata=metadata))

    def _update(self, weights: list[str]) -> "Revision":
        from gradwire.sync import Subscriber

        with ExitStack() as stack:
            tensors: dict[str, Array] = {}
            for name in self._shards(weights):
                file = stack.enter_context(open(self._staging.path(name), "r+b"))
                tensors |= stack.enter_context(safetensors_file.mapped(file, writable=True))
            subscriber = Subscriber(
                self._args.store,
                tensors,
                storage_options=dict(self._args.storage_option),
                temp_dir=self._staging.path(""),
                progress=self.read.append,
                threads=self._args.threads,
            )
            subscriber.update()
        if subscriber.held is None:
            raise Failure("the store has been emptied")
        return subscriber.held

    def _relabel(self, weights: list[str], described: Description) -> None:
        for name in self._shards(weights):
            with model_folder.open_mapped(self._staging.path(name)) as tensors:
                os.unlink(self._staging.path(name))
                self._write(name, tensors, described)

    def _shards(self, weights: list[str]) -> list[str]:
        return weights if self._file else [name for name in weights if not name.endswith(".json")]

    def _commit(self, weights: list[str], described: Description) -> bool:
        have = model_folder.read_companions(self._folder) if described.companions else {}
        companions = [name for name, data in described.companions.items() if have.get(name) != data]
        for name in companions:
            self._staging.write(name, described.companions[name])
        # A loader starts from the last of the weights' files, so that goes first and comes last.
        old = [*reversed(weights), *self._old_weights(described.stem)] if weights else []
        if new := companions + weights:
            self._staging.commit(old, new)
        return bool(new)


def _specs(revision: "Revision") -> dict[str, TensorSpec]:
    return {
        name: TensorSpec.named(dtype, shape) for name, (shape, dtype) in revision.tensors.items()
    }


def _difference(specs: Mapping[str, TensorSpec], revision: "Revision") -> str | None:
    """A file may leave out all but one of some tied names."""
    expected, tied = _specs(revision), revision.tied
    for name, spec in specs.items():
        if name not in expected:
            return f"the store has no tensor {name!r}"
        if spec != (other := expected[name]):
            forms = f"{spec.dtype_name} {spec.shape}, not {other.dtype_name} {other.shape}"
            return f"tensor {name!r} is {forms}"
    held = {tied.get(name, name) for name in specs}
    missing = (name for name in expected if tied.get(name, name) not in held)
    return next((f"it has no tensor {name!r}" for name in missing), None)
