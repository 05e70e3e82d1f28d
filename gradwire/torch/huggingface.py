"""Compressed gradients under the Hugging Face `Trainer`.

compress_trainer(trainer, "budget(bits=0.5, equalize=true)")
"""

from typing import Any

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ImportError(
        "gradwire.torch.huggingface needs transformers: run `pip install transformers accelerate`"
    ) from None

import gradwire as gw

from .hook import HookState
from .rules import Schedule
from .trainers import METRIC, Compression, Settings

__all__ = ["TrainerCompression", "compress_trainer"]

_NO_DDP = (
    "use neither FSDP nor DeepSpeed, and set eval_on_start in place of an evaluate() before the "
    "first train(), after which the Trainer does not wrap the model"
)


def compress_trainer(
    trainer: Trainer,
    codec: "Schedule | None" = None,
    *,
    reset_residuals: bool = False,
    **options: Any,
) -> "TrainerCompression":
    """Adds a callback that compresses `trainer`'s gradients. Call it on every rank.

    `codec` and `options` are those of `compress_ddp`. With `reset_residuals`, a resumed run leaves
    out the checkpoint's residuals.
    """
    if not isinstance(trainer, Trainer):
        raise gw.InputError(f"expected a transformers.Trainer, not {type(trainer).__name__}")
    callbacks = trainer.callback_handler.callbacks
    if any(isinstance(one, TrainerCompression) for one in callbacks):
        raise gw.InputError("compress_trainer was already called on this trainer")
    callback = TrainerCompression(trainer, Settings(codec, reset_residuals, **options))
    # First, so that the callbacks that report logs find the bytes among them.
    callbacks.insert(0, callback)
    return callback


class TrainerCompression(TrainerCallback):  # type: ignore[misc]
    """The callback that `compress_trainer` adds."""

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self._trainer, self._settings = trainer, settings
        self._model: object = None
        self._compression: Compression | None = None
        self._resumed_from: str | None = None
        # No event says which checkpoint is resumed, and `on_save` comes after the older ones are
        # deleted. So the residuals are saved and loaded where the optimizer's state is.
        self._save_optimizer = trainer._save_optimizer_and_scheduler
        self._load_optimizer = trainer._load_optimizer_and_scheduler
        trainer._save_optimizer_and_scheduler = self._save
        trainer._load_optimizer_and_scheduler = self._load

    @property
    def state(self) -> HookState | None:
        """None before training, and in a single process."""
        return self._compression.state if self._compression else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, scaler = self._trainer.model_wrapped, self._trainer.accelerator.scaler
        # A second `train()` keeps DDP, and so its hook, unless `model_init` makes a new model.
        if model is not self._model:
            self._compression = self._settings.attach(model, args.world_size, scaler, _NO_DDP)
            self._model = model
        folder, self._resumed_from = self._resumed_from, None
        if self._compression and state.global_step:
            if folder is None:
                raise gw.InputError("this Trainer resumed without loading its optimizer's state")
            self._compression.load(folder)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
        if self.state and ("loss" in logs or "train_loss" in logs):
            logs[METRIC] = state.log_history[-1][METRIC] = self.state.bytes_sent

    def _save(self, output_dir: str) -> None:
        if self._compression:
            # A checkpoint on SIGTERM is made only by the ranks that have had the signal.
            together = not getattr(self._trainer.args, "enable_jit_checkpoint", False)
            self._compression.save(output_dir, wait=together)
        self._save_optimizer(output_dir)

    def _load(self, checkpoint: str | None) -> None:
        self._load_optimizer(checkpoint)
        self._resumed_from = checkpoint
