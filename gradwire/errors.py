"""The errors, split by whose fault they are: the caller's, or the message's (`DecodeError`)."""

import sys
import warnings
from typing import Self


def quoted(name: object) -> str:
    """A name fit for an error's text: escaped, since it may come from a stranger, and short."""
    text = repr(name)
    return text if len(text) <= 120 else text[:117] + "..."


class GradwireWarning(UserWarning):
    """A request was valid, but some of it had no effect."""


def warn_caller(text: str) -> None:
    """Warns at the line that called into gradwire, however deep the call has gone."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(text, GradwireWarning, stacklevel=level)


class GradwireError(Exception):
    """The base of gradwire's errors, with fields that let a caller act without reading the text.

    `tensor` is the name or number of the tensor concerned; `offset`, a byte of the message.
    `argument` names the keyword argument that would mend the error, and `advice` says how.
    """

    # Defaults on the class serve the errors that were pickled before a field was added.
    tensor: str | int | None = None
    offset: int | None = None
    argument: str | None = None
    advice: str | None = None

    @property
    def reason(self) -> str:
        """The text without the tensor and the offset."""
        return super().__str__() + (f"; {self.advice}" if self.advice else "")

    def __str__(self) -> str:
        places = [] if self.tensor is None else [f"tensor {quoted(self.tensor)}"]
        places += [] if self.offset is None else [f"byte {self.offset}"]
        return self.reason + (f" ({', '.join(places)})" if places else "")

    def advise(self, argument: str, advice: str) -> Self:
        self.argument, self.advice = argument, advice
        return self

    def at(self, tensor: str | int | None, offset: int | None = None) -> Self:
        """Fills in whichever of the two places is not yet known."""
        self.tensor = tensor if self.tensor is None else self.tensor
        self.offset = offset if self.offset is None else self.offset
        return self


class CodecError(GradwireError, ValueError):
    """A codec is misspelled, or cannot be used in this way."""


class BudgetError(CodecError):
    """A size is too small for the headers. `minimum` is the least that would do, in bytes."""

    minimum: int = 0


class InputError(GradwireError, ValueError):
    """An argument is not something that gradwire can take."""


class NonFiniteError(InputError):
    """NaN or infinity where only finite values make sense."""


class DecodeError(GradwireError):
    """A message was refused. `refusal` is the specification's name for the rule that it broke."""

    refusal: str | None = None


class TruncatedError(DecodeError):
    """The message ends early."""


class CorruptError(DecodeError):
    """The message is damaged or malformed."""


class UnsupportedError(DecodeError):
    """The message needs a newer gradwire, or a coder that is not installed."""


class LimitError(DecodeError):
    """The message asks for more than `Limits`, or this machine, allows.

    `limit` names the field of `Limits`, if one is the cause, and `needed` is its least value that
    would get the reader past this point.
    """

    limit: str | None = None
    needed: int | None = None


class MismatchError(DecodeError):
    """The message does not hold the tensors that were expected, or was made from another base."""
