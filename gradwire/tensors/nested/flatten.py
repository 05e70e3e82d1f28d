"""`flatten`: a nested structure as tensors by path, and a `Tree` of all the rest."""

import io
import sys
from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ...errors import InputError, quoted, warn_caller
from ..frameworks import is_torch
from . import torch_values
from .containers import PLAIN, children_of, is_tensor
from .tree import Leaf, Map, Set, Tree, Typed, as_text

Path = tuple[Any, ...]
# Each of these takes at most four levels of a tree, and the tensor within them a few more.
_MAX_NESTING = 32


def flatten(structure: Any) -> tuple[Any, Tree]:
    """A dict of the tensors by path, or the one tensor if that is all there is, and their tree."""
    return split(structure, meta_is_plain=True)


def split(structure: Any, meta_is_plain: bool) -> tuple[Any, Tree]:
    """A tensor on torch's meta device has no values to send. But in `like` it stands for some."""
    visitor = _Visitor(meta_is_plain)
    root = visitor.visit(structure, (), named=True)
    if visitor.paths == [()]:
        return visitor.tensors[0], Tree(root, (0,))
    names = _names(visitor.paths)
    return dict(zip(names, visitor.tensors, strict=True)), Tree(root, tuple(names))


def is_free_name(name: object, owner: Any) -> bool:
    """An attribute from a message must not stand in for a method or a hook."""
    return isinstance(name, str) and not name.startswith("__") and not hasattr(type(owner), name)


def _joined(path: Path) -> str:
    return "/".join(map(str, path)).encode(errors="backslashreplace").decode()


def _names(paths: list[Path]) -> list[str]:
    """Paths that would read alike, such as those of 1 and "1", are all spelled out. So a name does
    not depend on the order of a dict."""
    names = list(map(_joined, paths))
    if len(set(names)) < len(names):
        uses = Counter(names)
        pairs = zip(names, paths, strict=True)
        names = [
            _joined(tuple(map(repr, path))) if uses[name] > 1 else name for name, path in pairs
        ]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"two tensors would both be named {quoted(repeated[0])}")
    return names


def _name_in_errors(path: Path) -> str | None:
    return _joined(path) if path else None


def _label(path: Path) -> str:
    return quoted(_joined(path)) if path else "the input"


class _Visitor:
    """Only a tensor that is `named`, by a path of keys and positions, becomes one of `tensors`."""

    def __init__(self, meta_is_plain: bool) -> None:
        self._meta_is_plain = meta_is_plain
        self.tensors: list[Any] = []
        self.paths: list[Path] = []
        self._first_at: dict[Hashable, int] = {}

    def visit(self, node: Any, path: Path, named: bool) -> Any:
        kind = type(node)
        if kind in PLAIN:
            return node
        if len(path) > _MAX_NESTING:
            why = f"is nested more than {_MAX_NESTING} deep, or holds itself"
            raise InputError(f"{_label(path[:3])} {why}")
        if is_torch(node):
            return self._torch_tensor(node, path, named)
        if isinstance(node, np.generic) and (not named or node.dtype.kind in "SU"):
            return self.visit(node.item(), (*path, ""), named)
        if named and is_tensor(node):
            leaf = self._leaf(node, path)
            return Typed("scalar", leaf) if isinstance(node, np.generic) else leaf
        if found := _simple(node) or ("torch" in sys.modules and torch_values.described(node)):
            return found
        if kind in (set, frozenset):
            # Sorted, so that a set gives the same bytes in every process.
            members = Set(sorted((self._key(one, path) for one in node), key=as_text))
            return members if kind is set else Typed("frozenset", members)
        if (children := children_of(node)) is None:
            why = f"expected an array, a tensor, a container or a plain value, not {kind.__name__}"
            raise InputError(why).at(_name_in_errors(path))
        if not isinstance(children, Mapping):
            items = [self.visit(one, (*path, n), named) for n, one in enumerate(children)]
            return items if isinstance(children, list) else Typed("tuple", items)
        keys = [self._key(key, path) for key in children]
        # A tensor's text would be long, and need not tell it from another.
        steps = [n if is_torch(key) else key for n, key in enumerate(children)]
        pairs = zip(steps, children.values(), strict=True)
        built = Map(keys, [self.visit(one, (*path, step), named) for step, one in pairs])
        if kind is OrderedDict:
            return self._with_attributes(Typed("OrderedDict", built), node, path)
        return Typed("Counter", built) if kind is Counter else built

    def _key(self, key: Any, path: Path) -> Any:
        if isinstance(key, str):
            return str.__str__(key)
        if isinstance(key, tuple) and type(key).__name__ != "Size":
            # A named tuple as a dict could be no key.
            key = tuple(key)
        return self.visit(key, (*path, "(a key)"), named=False)

    def _leaf(self, tensor: Any, path: Path) -> Leaf:
        self.tensors.append(tensor)
        self.paths.append(path)
        return Leaf(len(self.tensors) - 1)

    def _torch_tensor(self, tensor: Any, path: Path, named: bool) -> Any:
        def place(values: Any, *step: int) -> Any:
            if not named or (values.is_meta and self._meta_is_plain):
                return torch_values.inline(values)
            leaf = self._leaf(values, (*path, *step))
            if values is tensor and (memory := torch_values.memory_of(tensor)):
                first = self._first_at.setdefault(memory, leaf.number)
                return leaf if first == leaf.number else Typed("torch.tied", [leaf, first])
            return leaf

        try:
            node = torch_values.described_tensor(tensor, place)
        except InputError as error:
            raise error.at(_name_in_errors(path)) from None
        except (RuntimeError, ValueError) as error:
            why = f"the tensor's values cannot be read: {error}"
            raise InputError(why).at(_name_in_errors(path)) from None
        torch = sys.modules["torch"]
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        return self._with_attributes(node, tensor, path) if is_plain else node

    def _with_attributes(self, node: Any, owner: Any, path: Path) -> Any:
        kept = Map([], [])
        for name, value in vars(owner).items():
            try:
                if not is_free_name(name, owner):
                    raise InputError(name)
                kept.values.append(self.visit(value, (*path, name), named=False))
                kept.keys.append(name)
            except InputError:
                warn_caller(f"the attribute {quoted(name)} of {_label(path)} is left out")
        return Typed("attributes", [node, kept]) if kept.keys else node


def _simple(node: Any) -> Typed | None:
    if type(node) is complex:
        return Typed("complex", [node.real, node.imag])
    if type(node) is bytearray:
        return Typed("bytearray", bytes(node))
    if type(node) is io.BytesIO and not node.closed:
        return Typed("BytesIO", [node.getvalue(), node.tell()])
    return None
