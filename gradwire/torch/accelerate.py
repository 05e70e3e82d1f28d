"""Compressed gradients in a loop that uses accelerate.

compress_prepared(accelerator, model, "budget(bits=0.5, equalize=true)")
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from .hook import HookState
from .rules import Schedule
from .trainers import Settings

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = ["compress_prepared"]


def compress_prepared(
    accelerator: "Accelerator",
    model: Module,
    codec: "Schedule | None" = None,
    *,
    reset_residuals: bool = False,
    **options: Any,
) -> HookState | None:
    """`compress_ddp` for a `model` that `accelerator.prepare` returned. Call it on every rank.

    `save_state` and `load_state` then include each rank's residuals, unless `reset_residuals`
    leaves them out of the loading. A single process gets a warning, and None.
    """
    settings = Settings(codec, reset_residuals, **options)
    advice = "pass the model that prepare() returned, and use neither FSDP nor DeepSpeed"
    compression = settings.attach(model, accelerator.num_processes, accelerator.scaler, advice)
    if compression is None:
        return None
    parameter = next(model.parameters())

    def names(models: list[Module]) -> Iterator[str]:
        """The hooks get all of the accelerator's models, without their wrappers."""
        for number, one in enumerate(models):
            if next(one.parameters(), None) is parameter:
                yield f"gradwire_{number}" if number else "gradwire"

    def save(models: list[Module], weights: object, folder: str) -> None:
        for name in names(models):
            compression.save(folder, name)

    def load(models: list[Module], folder: str) -> None:
        for name in names(models):
            compression.load(folder, name)

    # `register_for_checkpointing` would save the first rank's residuals for all.
    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    return compression.state
