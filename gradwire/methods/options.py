"""A method's options: the fields of its dataclass, their checks, and their text."""

import dataclasses
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np

from ..errors import CodecError


def options_of(method: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(method) if dataclasses.is_dataclass(method) else ()


class Method:
    """Something that a codec string can name. `__post_init__` checks its options with these."""

    name: ClassVar[str]

    def __str__(self) -> str:
        fields = options_of(self)
        given = [
            (f.name, getattr(self, f.name)) for f in fields if getattr(self, f.name) != f.default
        ]
        options = ", ".join(f"{name}={str(value).lower()}" for name, value in given)
        name = getattr(self, "name", type(self).__name__.lower())
        return f"{name}({options})" if options else name

    def _one_of(self, *options: str) -> None:
        if sum(getattr(self, option) is not None for option in options) != 1:
            raise CodecError(
                f"{self.name} takes exactly one of {', '.join(f'{o}=' for o in options)}"
            )

    def _integer(self, option: str, least: int, most: int = (1 << 63) - 1) -> None:
        """Checks an option that may be None, and stores it as a plain int."""
        value = getattr(self, option)
        whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
        if value is not None:
            if isinstance(value, bool) or not whole or not least <= value <= most:
                reach = f"from {least} to {most}" if most >> 62 == 0 else f"of at least {least}"
                raise self._wrong(option, f"an integer {reach}")
            object.__setattr__(self, option, int(value))

    def _number(self, option: str, allowed: Callable[[Any], bool], what: str) -> None:
        value = getattr(self, option)
        if value is not None:
            if isinstance(value, bool) or not isinstance(value, Real) or not allowed(value):
                raise self._wrong(option, what)
            # An integer can be too large for a float.
            object.__setattr__(self, option, float(value) if value < 1e308 else np.inf)

    def _fraction(self, option: str) -> None:
        self._number(option, lambda value: 0 < value <= 1, "above 0 and at most 1")

    def _positive(self, option: str) -> None:
        self._number(option, lambda value: 0 < value < 1e308, "a finite number above 0")

    def _choice(self, option: str, *choices: object) -> None:
        value = getattr(self, option)
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            raise self._wrong(option, " or ".join(str(choice).lower() for choice in choices))

    def _wrong(self, option: str, what: str) -> CodecError:
        return CodecError(f"{self.name}: {option} must be {what}, not {getattr(self, option)!r}")
