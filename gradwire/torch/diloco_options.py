"""The checks of a `DiLoCo`'s arguments, which need no other rank."""

import math
from numbers import Real

import gradwire as gw

from .groups import Group


def require_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise gw.InputError(f"{name} must be a torch {kind.__name__}, not {type(value).__name__}")


def check_outer(lr: object, momentum: object, weight_decay: object, optimizer: object) -> None:
    _require_rate("outer_lr", lr)
    _require_rate("outer_momentum", momentum, 1)
    _require_rate("weight_decay", weight_decay)
    if optimizer is not None and not callable(optimizer):
        raise gw.InputError("outer_optimizer must be a function that makes an optimizer")


def check_residual(residual: str, error_feedback: bool, decay: float) -> None:
    if residual not in ("buffer", "model"):
        raise gw.InputError(f"residual must be 'buffer' or 'model', not {residual!r}")
    if residual == "model" and (not error_feedback or decay != 1):
        raise gw.InputError("residual='model' has no buffer for error_feedback or decay to act on")


def check_with_manager(group: Group, strategy: str) -> None:
    if group is not None:
        raise gw.InputError("the manager's process group joins the islands, so leave group out")
    if strategy == "sharded":
        raise gw.InputError(
            "with a manager the strategy is 'gather': under 'sharded', an island that is lost "
            "would take the residual of its shard's mean with it"
        )


def _require_rate(name: str, value: object, below: float = math.inf) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        raise gw.InputError(f"{name} must be at least 0 and below {below}, not {value!r}")
