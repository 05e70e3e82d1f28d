"""A seeded generator of small valid messages, written from spec/format.md.

It draws fields, not tensors, so it reaches corners that no encoder would choose. Every message is
within the default limits. Most are a few hundred bytes; some hold thousands of values.
"""

from .messages import Case, generate

__all__ = ["Case", "generate"]
