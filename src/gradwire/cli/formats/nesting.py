"""Nested checkpoints as flat tensors, and an outline from which the nest is built again.

A tensor's name is its path, joined by "/". In the outline a plain value stands for itself, and the
rest are lists that start with a tag:

    ["tensor"]                  the next tensor
    ["tensors", n]              a dict of the next n tensors, whose keys are in their names
    ["dict", key, value, ...]   and likewise "list" and "tuple", with only values
    ["other", path, type]       a value that has no form here; it never reaches a message
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..failures import Failure

_PLAIN = (type(None), bool, int, float, str, bytes)
# Deeper than any real checkpoint, and it stops a container that holds itself.
_MAX_DEPTH = 32


def flatten(root: Any, is_tensor: Callable[[Any], bool]) -> tuple[dict[str, Any], Any]:
    """The tensors by name, and the outline."""
    tensors: dict[str, Any] = {}

    def visit(node: Any, path: tuple[str, ...]) -> Any:
        name = "/".join(path)
        if len(path) > _MAX_DEPTH:
            raise Failure(f"the checkpoint is nested more than {_MAX_DEPTH} deep")
        if is_tensor(node):
            if name in tensors:
                raise Failure(f"two tensors would both be named {name!r}")
            tensors[name] = node
            return ["tensor"]
        if isinstance(node, Mapping) and all(type(key) in _PLAIN for key in node):
            parts = [(key, visit(value, (*path, str(key)))) for key, value in node.items()]
            if all(type(key) is str and part == ["tensor"] for key, part in parts):
                return ["tensors", len(parts)]
            return ["dict", *(item for pair in parts for item in pair)]
        if isinstance(node, list | tuple):
            tag = "list" if isinstance(node, list) else "tuple"
            return [tag, *(visit(item, (*path, str(n))) for n, item in enumerate(node))]
        if isinstance(node, Mapping):
            for key, value in node.items():
                visit(value, (*path, str(key)))
        return node if type(node) in _PLAIN else ["other", name, type(node).__name__]

    return tensors, visit(root, ())


def check_outline(outline: Any) -> None:
    """Refuses one from which the checkpoint could not be built again."""
    match outline:
        case ["other", path, kind]:
            raise Failure(f"{path!r} is a {kind}, which a message cannot hold")
        case [_, *parts]:
            for part in parts:
                check_outline(part)


def nest(outline: Any, tensors: Mapping[str, Any]) -> Any:
    """The outline comes from a message, so it may be anything: then this raises ValueError."""
    names: Iterator[str] = iter(tensors)

    def take(prefix: str) -> str:
        name = next(names, None)
        if name is None or not name.startswith(prefix):
            raise ValueError("a tensor is missing")
        return name

    def build(node: Any, path: tuple[str, ...]) -> Any:
        if len(path) > _MAX_DEPTH:
            raise ValueError("it is too deep")
        match node:
            case ["tensor"]:
                return tensors[take("/".join(path))]
            case ["tensors", int(count)]:
                prefix = "/".join((*path, ""))
                taken = [take(prefix) for _ in range(count)]
                return {name.removeprefix(prefix): tensors[name] for name in taken}
            case ["dict", *items] if all(type(key) in _PLAIN for key in items[::2]):
                pairs = zip(items[::2], items[1::2], strict=True)
                built = {key: build(value, (*path, str(key))) for key, value in pairs}
                if 2 * len(built) == len(items):
                    return built
            case ["list" | "tuple" as tag, *items]:
                parts = [build(item, (*path, str(n))) for n, item in enumerate(items)]
                return parts if tag == "list" else tuple(parts)
            case _ if type(node) in _PLAIN:
                return node
        raise ValueError("it is malformed")

    root = build(outline, ())
    if next(names, None) is not None:
        raise ValueError("a tensor has no place in it")
    return root
