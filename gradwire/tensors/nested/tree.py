"""`Tree`: a nested structure without its tensors, as plain data.

A node is None, a bool, an int, a float, text, bytes, a list of nodes, or one of the classes here.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...errors import InputError

# Deep enough for any real structure, and shallow enough for Python's own recursion.
MAX_DEPTH = 150


class Leaf(NamedTuple):
    """The place of a tensor."""

    number: int


class Map(NamedTuple):
    keys: list[Any]
    values: list[Any]


class Set(NamedTuple):
    members: list[Any]


class Typed(NamedTuple):
    """A value of one of `TYPES`, described by a simpler one."""

    type: str
    value: Any


# By id. Messages hold these, so each keeps its meaning for ever, and no other is ever built.
TYPES = (
    *("tuple", "frozenset", "OrderedDict", "Counter", "complex", "bytearray", "BytesIO"),
    *("scalar", "attributes", "torch.Size", "torch.device", "torch.constant"),
    *("torch.Parameter", "torch.requires_grad", "torch.tied", "torch.sparse"),
    *("torch.quantized", "torch.nested", "torch.inline", "torch.storage"),
    "torch.meta",
)
# These add nothing to where a tensor is, or to its values. Some have a list, whose first item is
# the thing that they describe.
_MARKS = {"tuple", "OrderedDict", "Counter", "scalar", "torch.Parameter", "torch.requires_grad"}
_MARKS_WITH_DETAILS = {"attributes", "torch.tied", "torch.sparse"}
# With these, the tensors of the message are not the values that the structure has.
CONVERTED = {"torch.quantized", "torch.nested"}

Place = tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Tree:
    """The containers and plain values of a nested structure. `names` are its tensors', in order."""

    root: Any
    names: tuple[str | int, ...]

    def __repr__(self) -> str:
        return f"Tree({len(self.names)} tensors)"

    def leaves(self) -> Iterator[tuple[Place, Any]]:
        """Each `Leaf` and plain value, with a place that no other has."""
        waiting: list[tuple[Place, Any]] = [((), self.root)]
        while waiting:
            place, node = _unmarked(*waiting.pop())
            if type(node) is list:
                waiting += [((*place, f"[{number}]"), item) for number, item in enumerate(node)]
            elif type(node) is Map:
                waiting += [((*place, as_text(key)), one) for key, one in zip(*node, strict=True)]
            else:
                yield place, node

    def places(self) -> dict[str | int, Place]:
        return {self.names[one.number]: at for at, one in self.leaves() if type(one) is Leaf}


def checked_tree(tree: object) -> Tree:
    if not isinstance(tree, Tree):
        raise InputError(f"tree must be a gradwire.Tree, not {type(tree).__name__}")
    return tree


def _unmarked(place: Place, node: Any) -> tuple[Place, Any]:
    while type(node) is Typed:
        if node.type in _MARKS:
            node = node.value
        elif node.type in _MARKS_WITH_DETAILS:
            node = node.value[0]
        elif node.type in CONVERTED:
            node, place = node.value, (*place, node.type)
        else:
            break
    return place, node


def as_text(node: Any) -> str:
    """Equal for equal nodes, NaN too. `repr` would refuse an integer of thousands of digits."""
    if type(node) is int:
        return str(node) if node.bit_length() <= 64 else hex(node)
    if isinstance(node, list | tuple):
        return f"{type(node).__name__}({', '.join(map(as_text, node))})"
    return repr(node)
