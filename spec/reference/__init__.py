"""The reference decoder for gradwire: slow, plain, and written from spec/format.md alone.

Each module names the section that it implements. `decode` is the way in.
"""

from .limits import Limits
from .message import decode
from .model import Message, Tensor
from .protocol import answer
from .refusals import CLASS_OF, Refusal

__all__ = ["CLASS_OF", "Limits", "Message", "Refusal", "Tensor", "answer", "decode"]
