"""Compressed gradients under Lightning's `Trainer`.

Trainer(strategy="ddp", callbacks=[CompressionCallback("budget(bits=0.5, equalize=true)")])
"""

import os
import re
import shutil
from pathlib import Path
from typing import Any

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "lightning":
        raise
    raise ImportError(
        "gradwire.torch.lightning needs Lightning: run `pip install lightning`"
    ) from None

import gradwire as gw

from . import rank_files
from .hook import HookState
from .rank_state import require_count
from .rules import Schedule
from .trainers import METRIC, Compression, Settings

__all__ = ["CompressionCallback"]

# A checkpoint's entry. It has the `states` of all ranks, or the `mark` of their files.
_KEY = "gradwire"


class CompressionCallback(Callback):  # type: ignore[misc]
    """Compresses the gradients of a DDP strategy. `codec` and `options` are `compress_ddp`'s.

    A checkpoint holds all ranks' residuals if they come to at most `max_gather_bytes`. Otherwise
    each rank writes its own in a folder beside it. With `reset_residuals`, a resumed run leaves
    them out.
    """

    def __init__(
        self,
        codec: "Schedule | None" = None,
        *,
        reset_residuals: bool = False,
        max_gather_bytes: int = 1 << 28,
        **options: Any,
    ) -> None:
        require_count("max_gather_bytes", max_gather_bytes, 0)
        self._settings = Settings(codec, reset_residuals, **options)
        self._max_gather_bytes = max_gather_bytes
        self._checkpoints: _Checkpoints | None = None
        self._loaded: dict[str, Any] = {}

    @property
    def state(self) -> HookState | None:
        """That of the last `fit`. None before it, and in a single process."""
        return self._checkpoints.compression.state if self._checkpoints else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded = {}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # The model is not yet wrapped.
        if trainer.state.fn == "fit":
            self._loaded = checkpoint.get(_KEY, {})

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loaded, self._loaded, self._checkpoints = self._loaded, {}, None
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        model, advice = trainer.strategy.model, 'pass strategy="ddp"'
        compression = self._settings.attach(model, trainer.world_size, scaler, advice)
        if compression is None:
            return
        trained = (one for one in pl_module.parameters() if one.requires_grad)
        size = trainer.world_size * sum(max(one.nbytes, 4 * one.numel()) for one in trained)
        gather = size <= self._max_gather_bytes
        self._checkpoints = _Checkpoints(trainer.strategy, compression, gather)
        if trainer.ckpt_path:
            self._checkpoints.load(loaded, str(trainer.ckpt_path))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self.state and not trainer.barebones:
            pl_module.log(METRIC, float(self.state.bytes_sent))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Not called for the weights alone. The entry is filled once the path is known.
        if self._checkpoints:
            checkpoint[_KEY] = {}

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._checkpoints:
            self._checkpoints.together = False


class _Checkpoints:
    """Extends a strategy's saving and removing, since no hook is told a checkpoint's path.

    `together` is false after an exception, when a rank may be the only one that saves.
    """

    def __init__(self, strategy: Any, compression: Compression, gather: bool) -> None:
        self._strategy, self._gather = strategy, gather
        self.compression, self.together = compression, True
        strategy.save_checkpoint, strategy.remove_checkpoint = self.save, self.remove

    def save(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        strategy, compression, folder = self._strategy, self.compression, None
        is_remote = "://" in str(filepath)
        if _KEY in checkpoint and self.together and (self._gather or is_remote):
            checkpoint[_KEY] = {"states": list(map(rank_files.as_tensor, compression.gather()))}
        elif _KEY in checkpoint and not is_remote:
            # A name that holds a metric can differ between ranks.
            folder = _folder(strategy.broadcast(filepath) if self.together else filepath)
            compression.save(folder, compression.mark, wait=self.together)
            checkpoint[_KEY] = {"mark": compression.mark}
        type(strategy).save_checkpoint(strategy, checkpoint, filepath, storage_options)
        if folder and self.together:
            # The checkpoint that this one replaces needs its files until now.
            strategy.barrier()
            current = compression.path(folder, compression.mark)
            for path in set(folder.glob(compression.path(folder, "*").name)) - {current}:
                path.unlink()

    def remove(self, filepath: Any) -> None:
        type(self._strategy).remove_checkpoint(self._strategy, filepath)
        if self._strategy.local_rank == 0:
            # Hosts that share a disk all try.
            shutil.rmtree(_folder(filepath), ignore_errors=True)

    def load(self, entry: dict[str, Any], filepath: str) -> None:
        compression = self.compression
        if (mark := entry.get("mark")) is not None:
            if not re.fullmatch(r"[0-9a-f]+-[0-9]+", str(mark)):
                raise gw.InputError(f"gradwire's entry in {filepath} is damaged")
            folder = _folder(filepath)
            if not compression.path(folder, mark).exists():
                # `last.ckpt` may be a link.
                folder = _folder(os.path.realpath(filepath))
            compression.load(folder, mark, required=True)
            return

        def read() -> dict[str, Any] | None:
            if compression.rank >= len(states := entry.get("states", [])):
                return None
            data = states[compression.rank].cpu().numpy().data
            return rank_files.from_bytes(data, f"gradwire's entry in {filepath}")

        compression.restore(read, filepath)


def _folder(checkpoint: object) -> Path:
    return Path(f"{checkpoint}.gradwire").expanduser()
