"""What the Hugging Face, Lightning and accelerate integrations share: `compress_ddp` on a model
that a framework has wrapped, and every rank's state in that framework's checkpoints."""

import copy
import inspect
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw

from . import rank_files
from .ddp import compress_ddp
from .link import Link
from .rules import Schedule

# The name under which a framework logs `bytes_sent`.
METRIC = "gradwire_bytes_sent"
_ADVICE = "to go on without the residuals, pass reset_residuals=True"


class Settings:
    """The arguments for `compress_ddp`, until a framework has wrapped the model."""

    def __init__(self, codec: "Schedule | None", reset_residuals: bool, **options: Any) -> None:
        self._options = options if codec is None else {"codec": codec, **options}
        self._reset_residuals = reset_residuals
        # A misspelled option shows now, and also in a single process.
        inspect.signature(compress_ddp).bind(None, **self._options)

    def attach(self, model: Any, processes: int, scaler: Any, advice: str) -> "Compression | None":
        """Call it on every rank. A single process gets a warning, and None.

        `advice` says how to get DDP from the framework.
        """
        if processes == 1:
            _warn("gradwire compresses nothing, since training runs in a single process")
            return None
        if not isinstance(getattr(model, "_orig_mod", model), DistributedDataParallel):
            raise gw.InputError(
                f"the model in training is a {type(model).__name__}, and gradwire can compress "
                f"here only under DistributedDataParallel: {advice}"
            )
        return Compression(model, {"scaler": scaler, **self._options}, self._reset_residuals)


class Compression:
    """A model's `HookState`, and its way in and out of checkpoints. Every rank makes each call."""

    def __init__(
        self, model: torch.nn.Module, options: dict[str, Any], reset_residuals: bool
    ) -> None:
        self.state = compress_ddp(model, **options)
        self._reset_residuals, self._initial = reset_residuals, self.state.state_dict()
        # The hook's group is idle between steps. Another link keeps this out of `bytes_sent`.
        self._link = Link(self.state._link.group, model.parameters())
        self._link.begin({"calls": "a checkpoint"})
        self.rank = self._link.rank
        self._begin_run()

    @property
    def mark(self) -> str:
        """The same in the states that the ranks save together, and in no others."""
        return f"{self._run}-{self.state.steps}"

    def save(self, folder: str | Path, name: str = "gradwire", *, wait: bool = True) -> None:
        """Writes this rank's file. With `wait`, it returns only if every rank has written."""
        if not wait:
            rank_files.write(self._saved(), self.path(folder, name))
            return
        with self._link.guard():
            self.save(folder, name, wait=False)
        self._link.agree()

    def load(self, folder: str | Path, name: str = "gradwire", *, required: bool = False) -> None:
        """From the files of `save`. A rank reads only its own, so they need no shared disk."""
        self.restore(lambda: rank_files.read(self.path(folder, name)), str(folder), required)

    def path(self, folder: str | Path, name: str) -> Path:
        return Path(folder, f"{name}_rank{self.rank}.pt")

    def gather(self) -> list[memoryview]:
        """Every rank's state on the first rank, and nothing on the others."""
        own = b""
        with self._link.guard():
            own = rank_files.to_bytes(self._saved())
        gathered = self._link.exchange([own] + [b""] * (self._link.size - 1))
        return gathered if self.rank == 0 else []

    def restore(
        self, read: Callable[[], dict[str, Any] | None], where: str, required: bool = False
    ) -> None:
        """`read` gives this rank's state, if there is one. After a refusal no rank has changed."""
        saved, summaries = self._read(read, where)
        first = next(filter(None, summaries), None)
        if first is None and (self._reset_residuals or not required):
            self.state.load_state_dict(self._initial)
            _warn(f"{where} holds no gradwire state, so residuals and the warm-up start afresh")
        elif first and (self._reset_residuals or first["world_size"] != self._link.size):
            self.state.load_state_dict(first, reset_residuals=True)
            if not self._reset_residuals:
                sizes = f"{first['world_size']} ranks, and there are now {self._link.size}"
                _warn(f"{where} was saved by {sizes}, so gradwire's residuals are dropped")
        else:
            _require_one_checkpoint(summaries, where)
            with self._link.guard():
                copy.copy(self.state).load_state_dict(saved)
            self._link.agree()
            self.state.load_state_dict(saved)
        self._begin_run()

    def _begin_run(self) -> None:
        self._run = self._link.gather(os.urandom(8))[0].hex()

    def _saved(self) -> dict[str, Any]:
        return self.state.state_dict() | {"mark": self.mark}

    def _read(
        self, read: Callable[[], dict[str, Any] | None], where: str
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """This rank's state, and every rank's without its residuals. An absent one is empty."""
        saved: dict[str, Any] = {}
        summary: dict[str, Any] = {}
        with self._link.guard():
            try:
                if (found := read()) is not None:
                    saved, summary = found, _without_residuals(found, where)
            except gw.InputError as error:
                if not self._reset_residuals:
                    raise gw.InputError(f"{error}; {_ADVICE}") from error
        gathered = self._link.gather(rank_files.to_bytes(summary))
        return saved, [rank_files.from_bytes(one, where) for one in gathered]


def _without_residuals(saved: dict[str, Any], where: str) -> dict[str, Any]:
    if not {"encoder", "mark", "world_size"} <= saved.keys():
        raise gw.InputError(f"{where} holds something else in the place of gradwire's state")
    encoder = saved["encoder"]
    return saved | {"encoder": {"step": encoder.get("host", encoder).get("step")}}


def _require_one_checkpoint(summaries: list[dict[str, Any]], where: str) -> None:
    if missing := [str(rank) for rank, summary in enumerate(summaries) if not summary]:
        raise gw.InputError(
            f"{where} lacks gradwire's state for rank {', '.join(missing)}, so it was not "
            f"written or copied in full; {_ADVICE}"
        )
    if len({summary["mark"] for summary in summaries}) > 1:
        raise gw.InputError(f"{where} mixes gradwire's states of different checkpoints; {_ADVICE}")


def _warn(text: str) -> None:
    warnings.warn(text, gw.GradwireWarning, stacklevel=3)
