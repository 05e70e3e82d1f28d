"""Nested checkpoints as flat tensors, and a tree of plain values from which to rebuild them.

A tensor's name is its path, joined by "/". In the tree a plain value stands for itself, and the
rest are lists that start with a tag:

    ["tensor", *marks]            the next tensor; the marks are "Parameter" and "requires_grad"
    ["tensors", n, *tensors]      a dict of the next n tensors, whose keys are in their names;
                                  each has its ["tensor", *marks] here only if any has a mark
    ["dict", key, value, ...]     and likewise "list", "tuple", "set" and "Size", with only values
    ["OrderedDict", dict]         and likewise "Counter"
    ["attributes", owner, dict]   a tensor or an OrderedDict, and its attributes
    ["bytearray", bytes]
    ["complex", real, imaginary]
    ["device", text]              and likewise "dtype", "layout" and "qscheme"

Messages hold trees, so a tag keeps its meaning for ever, and no type but these is ever built.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import Failure

_PLAIN = (type(None), bool, int, float, str, bytes)
# Deeper than any real checkpoint, and it stops a container that holds itself.
_MAX_DEPTH = 32

Path = tuple[str, ...]


class Flattened:
    """A checkpoint split into its `tensors` by name, and the `tree` that holds them.

    `refusals` names the values that have no form in a tree, which is then of no use.
    `losses` names what comes back changed.
    """

    def __init__(self, torch: Any, root: Any, keep_attributes: bool = True) -> None:
        self._torch, self._keep_attributes = torch, keep_attributes
        self.tensors: dict[str, Any] = {}
        self.refusals: list[str] = []
        self.losses: list[str] = []
        self.has_attributes = False
        self.tree = self._visit(root, ())

    def _visit(self, node: Any, path: Path) -> Any:
        torch, kind = self._torch, type(node)
        if len(path) > _MAX_DEPTH:
            raise Failure(f"the checkpoint is nested more than {_MAX_DEPTH} deep")
        if kind in _PLAIN:
            return node
        if torch.is_tensor(node):
            return self._with_attributes(self._tensor(node, path), node, path)
        if kind is dict:
            return self._dict(node, path)
        if kind in (OrderedDict, Counter):
            tree = [kind.__name__, self._dict(node, path)]
            return self._with_attributes(tree, node, path) if kind is OrderedDict else tree
        if kind in (list, tuple, torch.Size):
            return [kind.__name__, *(self._visit(x, (*path, str(n))) for n, x in enumerate(node))]
        if kind is set:
            # Sorted, so that the same file gives the same message in every process.
            return ["set", *(self._unnamed(x, path, "member") for x in sorted(node, key=repr))]
        if kind is bytearray:
            return ["bytearray", bytes(node)]
        if kind is complex:
            return ["complex", node.real, node.imag]
        if kind in (torch.device, torch.dtype, torch.layout, torch.qscheme):
            return [kind.__name__, str(node)]
        self.refusals.append(f"{_label(path)} is a {kind.__name__}")
        return None

    def _tensor(self, tensor: Any, path: Path) -> list[str]:
        torch, name = self._torch, "/".join(path)
        if name in self.tensors:
            raise Failure(f"two tensors would both be named {name!r}")
        self.tensors[name] = tensor
        if tensor.layout != torch.strided:
            self.losses.append(f"{_label(path)} is {tensor.layout}, and comes back dense")
        marks = {
            "Parameter": type(tensor) is torch.nn.Parameter,
            "requires_grad": tensor.requires_grad,
        }
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            self.losses.append(f"{_label(path)} comes back a Tensor, not a {type(tensor).__name__}")
        return ["tensor", *(mark for mark, holds in marks.items() if holds)]

    def _dict(self, node: Mapping[Any, Any], path: Path) -> list[Any]:
        keys = [self._unnamed(key, path, "key") for key in node]
        values = [self._visit(value, (*path, str(key))) for key, value in node.items()]
        if all(type(key) is str for key in keys) and all(_tag(x) == "tensor" for x in values):
            return ["tensors", len(values), *(values if any(x[1:] for x in values) else ())]
        return ["dict", *(item for pair in zip(keys, values, strict=True) for item in pair)]

    def _unnamed(self, node: Any, path: Path, role: str) -> Any:
        if type(node) in _PLAIN:
            return node
        if (tree := self._without_tensors(node, path)) is None:
            self.refusals.append(f"{_label(path)} has a {type(node).__name__} as a {role}")
        return tree

    def _without_tensors(self, node: Any, path: Path) -> Any:
        """The tree of a value that has no path to name a tensor by, or None if it has none."""
        inner = Flattened(self._torch, None, keep_attributes=False)
        try:
            tree = inner._visit(node, (*path, ""))
        except Failure:
            return None
        return None if inner.tensors or inner.refusals or inner.losses else tree

    def _with_attributes(self, tree: list[Any], owner: Any, path: Path) -> list[Any]:
        kept: list[Any] = []
        for name, value in vars(owner).items():
            allowed = self._keep_attributes and _is_free_name(name, owner)
            inner = self._without_tensors(value, path) if allowed else None
            if allowed and (inner is not None or value is None):
                kept += [name, inner]
            else:
                self.losses.append(f"the attribute {name!r} of {_label(path)} is left out")
        self.has_attributes |= bool(kept)
        return ["attributes", tree, ["dict", *kept]] if kept else tree


def _label(path: Path) -> str:
    return repr("/".join(path)) if path else "the checkpoint"


def _tag(tree: Any) -> Any:
    return tree[0] if isinstance(tree, list) and tree else None


def _is_free_name(name: object, owner: Any) -> bool:
    """An attribute from a message must not stand in for a method or a hook."""
    return isinstance(name, str) and not name.startswith("__") and not hasattr(type(owner), name)


def unflatten(torch: Any, tree: Any, tensors: Mapping[str, Any]) -> Any:
    """The tree comes from a message, so it may be anything: then this raises ValueError."""
    names: Iterator[str] = iter(tensors)
    constants = {
        (type(value).__name__, str(value)): value
        for value in vars(torch).values()
        if type(value) in (torch.dtype, torch.layout, torch.qscheme)
    }

    def take(prefix: str, node: Any) -> tuple[str, Any]:
        name = next(names, None)
        if name is None or not name.startswith(prefix):
            raise ValueError("a tensor is missing")
        if _tag(node) != "tensor" or not set(node[1:]) <= {"Parameter", "requires_grad"}:
            raise ValueError("it is malformed")
        # A new object, so that a failure further on leaves `tensors` as they were.
        tensor = tensors[name].detach()
        tensor = torch.nn.Parameter(tensor, False) if "Parameter" in node else tensor
        return name.removeprefix(prefix), tensor.requires_grad_("requires_grad" in node)

    def build(node: Any, path: Path) -> Any:
        # An attribute's value lies two steps below its owner here, and one in `Flattened`.
        if len(path) > _MAX_DEPTH + 1:
            raise ValueError("it is too deep")
        match node:
            case ["tensor", *_]:
                return take("/".join(path), node)[1]
            case ["tensors", int(count), *marked] if len(marked) in (0, count):
                prefix = "/".join((*path, ""))
                return dict(take(prefix, marked[n] if marked else ["tensor"]) for n in range(count))
            case ["dict", *items]:
                keys = [build(key, (*path, "")) for key in items[::2]]
                pairs = zip(keys, items[1::2], strict=True)
                built = {key: build(value, (*path, str(key))) for key, value in pairs}
                if len(built) == len(keys):
                    return built
            case ["OrderedDict" | "Counter" as tag, ["dict" | "tensors", *_] as inner]:
                return (Counter if tag == "Counter" else OrderedDict)(build(inner, path))
            case ["attributes", ["tensor" | "OrderedDict", *_] as inner, ["dict", *_] as pairs]:
                owner, attributes = build(inner, path), build(pairs, (*path, ""))
                if all(_is_free_name(name, owner) for name in attributes):
                    vars(owner).update(attributes)
                    return owner
            case ["list" | "tuple" | "set" | "Size" as tag, *items]:
                kind = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}[tag]
                return kind([build(item, (*path, str(n))) for n, item in enumerate(items)])
            case ["bytearray", bytes(data)]:
                return bytearray(data)
            case ["complex", float(real), float(imaginary)]:
                return complex(real, imaginary)
            case ["device", str(text)]:
                return torch.device(text)
            case ["dtype" | "layout" | "qscheme" as tag, str(text)]:
                if (tag, text) not in constants:
                    raise ValueError(f"this torch has no {tag} {text!r}")
                return constants[tag, text]
            case _ if type(node) in _PLAIN:
                return node
        raise ValueError("it is malformed")

    try:
        root = build(tree, ())
    except (TypeError, RuntimeError):  # Such as a list for a key, or integers that require grad.
        raise ValueError("it is malformed") from None
    if next(names, None) is not None:
        raise ValueError("a tensor has no place in it")
    return root
