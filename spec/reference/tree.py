"""spec/tree.md: the nodes of a nested structure. Section numbers here are that document's.

No class is built, so the rules that depend on a language or on torch are left out: which keys
are usable or equal, which names torch has, and what it can make.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from .dtypes import BY_NAME
from .fields import Body, unzigzag
from .records import TENSOR
from .refusals import Refusal

TREE_RECORD = 129
MARK = b"TREE"
MAX_DEPTH = 150
CLASS_OF = {
    "tree": "corrupt",
    "tree-type": "unsupported",
    "limit-tree": "limit",
    "limit-tree-nodes": "limit",
    "limit-tree-depth": "limit",
}


class TreeRefusal(Refusal):
    """The tree is refused. The message may still be valid, so these names are not the format's."""

    def __init__(self, name: str) -> None:
        Exception.__init__(self, name)
        self.name = name
        self.error_class = CLASS_OF[name]


def _require(condition: bool, refusal: str = "tree") -> None:
    if not condition:
        raise TreeRefusal(refusal)


@dataclass(frozen=True)
class Node:
    kind: str  # As in the table of section 2.
    value: Any = None  # An integer, a float's bits, bytes, a tensor's number, n, or a type.
    children: tuple["Node", ...] = ()  # A map has its keys, then its values.

    @property
    def keys(self) -> tuple["Node", ...]:
        return self.children[: self.value] if self.kind in ("map", "set") else ()

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all within it, in the order of their bytes."""
        yield self
        for child in self.children:
            yield from child.walk()


# Section 1: tree records.


def find_tree(records: Iterable[tuple[int, int, bytes]]) -> bytes | None:
    """Give the tree's bytes from what `read_records` yields, or None if there is no tree."""
    leading = takewhile(lambda record: record[1] != TENSOR, records)
    bodies = [body for _, kind, body in leading if kind == TREE_RECORD and body.startswith(MARK)]
    return b"".join(body.removeprefix(MARK) for body in bodies) if bodies else None


def read_tree(
    data: bytes, tensors: int, max_tree_bytes: int = 2**24, max_tree_nodes: int = 2**19
) -> list[str]:
    """Give a tree's nodes as section 7 writes them, or raise `TreeRefusal`."""
    _require(len(data) <= max_tree_bytes, "limit-tree")
    body = _Fields(data)
    size = body.varint()
    _require(size <= max_tree_nodes, "limit-tree-nodes")
    reader = _Reader(body, size)
    root = reader.node(depth=1)
    _require(body.position == len(data))
    _require(reader.size_left == 0)
    _require(reader.tensors == tensors)
    return [_written(node) for node in root.walk()]


class _Fields(Body):
    """The format's fields, of which any fault is `tree`."""

    @property
    def position(self) -> int:
        return self._at

    def take(self, length: int) -> bytes:
        _require(self.position + length <= self.length)
        return super().take(length)

    def varint(self) -> int:
        try:
            return super().varint()
        except Refusal:
            raise TreeRefusal("tree") from None

    def counted(self) -> bytes:
        return self.take(self.varint())


# Section 2: nodes.


class _Reader:
    """The state between nodes."""

    def __init__(self, body: _Fields, size: int) -> None:
        self._body = body
        self.size_left = size
        self.tensors = 0

    def node(self, depth: int) -> Node:
        _require(depth <= MAX_DEPTH, "limit-tree-depth")
        self.size_left -= 1
        _require(self.size_left >= 0)
        body = self._body
        match body.u8():
            case 0:
                return Node("none")
            case 1:
                return Node("false")
            case 2:
                return Node("true")
            case 3:
                return Node("integer", unzigzag(body.varint()))
            case 4:
                return Node("integer", unzigzag(int.from_bytes(body.counted(), "little")))
            case 5:
                return Node("float", body.u64())
            case 6:
                text = body.counted()
                _require(_is_utf8(text))
                return Node("text", text)
            case 7:
                return Node("bytes", body.counted())
            case 8:
                self.tensors += 1
                return Node("tensor", self.tensors - 1)
            case 9:
                n = body.varint()
                return Node("list", n, self._nodes(n, depth + 1))
            case 10:
                n = body.varint()
                return Node("map", n, self._keys(n, depth + 1) + self._nodes(n, depth + 1))
            case 11:
                n = body.varint()
                return Node("set", n, self._keys(n, depth + 1))
            case 12:
                type_id = body.u8()
                if type_id >= 128:
                    return self.node(depth + 1)
                _require(type_id in _FORMS, "tree-type")
                value = self.node(depth + 1)
                _require(_FORMS[type_id](value))
                return Node("typed", type_id, (value,))
        raise TreeRefusal("tree-type")

    def _nodes(self, n: int, depth: int) -> tuple[Node, ...]:
        return tuple([self.node(depth) for _ in range(n)])

    def _keys(self, n: int, depth: int) -> tuple[Node, ...]:
        tensors_before = self.tensors
        keys = self._nodes(n, depth)
        _require(self.tensors == tensors_before)
        plain = [key for key in keys if _equals_itself(key)]
        _require(len(set(plain)) == len(plain), "tree-type")
        return keys


def _is_utf8(text: bytes) -> bool:
    try:
        text.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        return False
    return True


def _equals_itself(key: Node) -> bool:
    """Is a repeat of this key the same key in any language? A NaN or an object may not be."""
    if key.kind == "float":
        return bool(key.value % 2**63 <= 0x7FF0000000000000)
    if key.kind == "typed" and key.value not in (0, 1):
        return False
    return all(map(_equals_itself, key.children))


# Section 3: types. A form says whether a node has it.

Form = Callable[[Node], bool]


def _kind(kind: str) -> Form:
    return lambda node: node.kind == kind


def _integer_from(lowest: int) -> Form:
    return lambda node: node.kind == "integer" and lowest <= node.value < 2**63


def _of_type(*types: int) -> Form:
    return lambda node: node.kind == "typed" and node.value in types


def _either(*forms: Form) -> Form:
    return lambda node: any(form(node) for form in forms)


def _list_of(form: Form) -> Form:
    return lambda node: node.kind == "list" and all(map(form, node.children))


def _items(*forms: Form) -> Form:
    return lambda node: (
        node.kind == "list"
        and len(node.children) == len(forms)
        and all(form(item) for form, item in zip(forms, node.children, strict=True))
    )


_none = _kind("none")
_float = _kind("float")
_text = _name = _kind("text")
_bytes = _kind("bytes")
_tensor = _kind("tensor")
_count = _integer_from(0)
_values = _either(_tensor, _of_type(18))
_block = _either(_none, _items(_integer_from(1), _integer_from(1)))


def _shape(node: Node) -> bool:
    return _list_of(_count)(node) and len(node.children) <= 255


def _wrapped_by(wrapper: int) -> Form:
    order = (15, 12, 13, 8)
    return _either(_tensor, _of_type(14, 16, 17, 18, 20, *order[: order.index(wrapper)]))


def _attributes(node: Node) -> bool:
    return node.kind == "map" and all(
        key.kind == "text" and not key.value.startswith(b"__") for key in node.keys
    )


def _tied(node: Node) -> bool:
    if not _items(_tensor, _count)(node):
        return False
    tensor, earlier = node.children
    return bool(earlier.value < tensor.value)


def _inline_tensor(node: Node) -> bool:
    if not _items(_bytes, _text, _shape)(node):
        return False
    elements, name, shape = node.children
    dtype = BY_NAME.get(name.value.decode("utf-8", "surrogatepass"))
    if dtype is None:
        raise TreeRefusal("tree-type")  # A later version may have it.
    d = math.prod(dimension.value for dimension in shape.children)
    if len(elements.value) != d * dtype.size:
        return False
    return dtype.name != "bool" or set(elements.value) <= {0, 1}


_FORMS: dict[int, Form] = {
    0: _kind("list"),
    1: _kind("set"),
    2: _kind("map"),
    3: _kind("map"),
    4: _items(_float, _float),
    5: _bytes,
    6: _items(_bytes, _count),
    7: _tensor,
    8: _items(_either(_of_type(2), _wrapped_by(8)), _attributes),
    9: _list_of(_integer_from(-(2**63))),
    10: _text,
    11: _name,
    12: _wrapped_by(12),
    13: _wrapped_by(13),
    14: _tied,
    15: _items(_values, _name, _count, _block),
    16: _either(
        _items(_values, _name, _shape, _none, _float, _kind("integer")),
        _items(_values, _name, _shape, _count, _of_type(18), _of_type(18)),
    ),
    17: _list_of(_values),
    18: _inline_tensor,
    19: _items(_bytes, _either(_name, _none)),
    20: _items(_name, _shape),
}


# Section 7: how the vectors write a node.


def _written(node: Node) -> str:
    match node.kind:
        case "none" | "false" | "true":
            return node.kind
        case "integer":
            return f"integer {node.value:#x}"
        case "float":
            return f"float {node.value:016x}"
        case "text" | "bytes":
            return f"{node.kind} {node.value.hex()}".rstrip()
    return f"{node.kind} {node.value}"
