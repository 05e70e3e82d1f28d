"""`encode`: tensors to one message in memory."""

from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from ..format.wire.limits import Limits
from ..methods.rules import CodecLike, Rules
from ..tensors.nested.tree import Tree
from ..tensors.structure import unpack
from .message import MessageWriter
from .sinks import MemorySink


def encode(
    tensors: Any,
    codec: CodecLike = "lossless",
    *,
    metadata: Mapping[str, Any] | None = None,
    seed: int | None = None,
    nonfinite: str = "raise",
    base: Any = None,
    follows: str | bytes | None = None,
    version: int | None = None,
    tree: Tree | None = None,
    limits: Limits | None = None,
    threads: int | None = None,
) -> bytes:
    """One array, a list, a mapping of names to arrays, or any nesting of those, as a message.

    `codec` is a codec string or `Codec`, a mapping of globs to those, or a function of name, shape
    and dtype. `seed` fixes every random choice. `nonfinite="keep"` lets NaN and infinity through a
    lossy codec unchanged. With `base`, the message holds differences from tensors that the receiver
    has too. With `follows`, a name for the state that the receiver holds, it has the positions and
    new values of what changed, and can be read without the base. `version` is the newest format
    version that the receiver can read, and a warning says if its `limits` would refuse the message.
    `tree` is what `flatten` gave with these tensors.
    """
    structure, items, tree = unpack(tensors, tree)
    rules = Rules(codec)

    def written(version: int | None) -> bytes:
        options = metadata, seed, nonfinite, base, version, threads
        message = MessageWriter(
            structure, *options, follows=follows, items=items, tree=tree, limits=limits
        )
        out = MemorySink()
        message.write_all(out.write, items, rules)
        return out.finish()

    try:
        return written(version)
    except InputError as error:
        # A lazy mapping shows only as it is read that format 1 cannot hold it.
        if error.argument != "version" or version is not None:
            raise
    return written(2)
