"""Telling a schedule, which is a function of the step, from a function that is a rule."""

import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from ..errors import CodecError

HOW_TO_CHOOSE = (
    "a rule is a function of (name, shape, dtype), and a schedule, which is for an Encoder's "
    "own codec, is a function of (step)"
)


def is_schedule(codec: object) -> bool:
    """Refuses a function that could be meant as either."""
    if not callable(codec):
        return False
    owner = getattr(codec, "__self__", None)
    if getattr(codec, "__name__", None) in ("get", "__getitem__") and owner is not None:
        if isinstance(owner, Mapping) and any(isinstance(key, str) for key in owner):
            raise CodecError("to look codecs up by name, pass the mapping itself, not its method")
        # Some of these have no signature, depending on Python's version.
        if isinstance(owner, Mapping | list | tuple):
            return True
    one, three, first = _arguments(codec)
    if one and three and first not in ("step", "name"):
        raise CodecError(
            f"this function could be a rule or a schedule: {HOW_TO_CHOOSE}. "
            "Call its first parameter `name` or `step` to say which"
        )
    if one and not three and first == "name":
        raise CodecError(f"this function takes a name alone: {HOW_TO_CHOOSE}")
    return one and first != "name"


def check_rule(function: Callable[..., Any]) -> None:
    """Where only a rule will do, refuses a schedule that a rule's arguments happen to fit."""
    # A signature takes as long as a small message, so the usual rule is passed without one.
    plain = isinstance(function, FunctionType) and not vars(function)
    if plain and "step" not in function.__code__.co_varnames:
        return
    one, three, first = _arguments(function)
    if one and three and first == "step":
        raise CodecError(f"expected a rule, not a schedule: {HOW_TO_CHOOSE}")


def _arguments(function: Callable[..., Any]) -> tuple[bool, bool, str | None]:
    """Whether it is known to take one argument, and three; and its first parameter's name."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return False, False, None
    return _takes(signature, 1), _takes(signature, 3), next(iter(signature.parameters), None)


def _takes(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True
