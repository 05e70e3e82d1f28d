"""A message's tree and its decoded tensors as the nested structure that the caller gets."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..errors import InputError, MismatchError, quoted
from ..format.parser import Parser
from ..format.wire.limits import Limits, limits_or_default
from ..format.wire.refusals import out_of_memory
from ..tensors.expected import Expected, check_present
from ..tensors.nested.containers import restored
from ..tensors.nested.tree import CONVERTED, Leaf, Place, Tree, as_text, checked_tree
from ..tensors.nested.unflatten import Mode, build
from ..tensors.structure import Key, unpack


def unflatten(tensors: Any, tree: Tree, *, limits: Limits | None = None) -> Any:
    """The structure that `flatten` took apart, around these tensors."""
    found = dict(unpack(tensors, checked_tree(tree)).items)
    check_present(tree.names, found)
    if len(found) > len(tree.names):
        extra = min(found.keys() - set(tree.names), key=str)
        raise MismatchError("the tree has no place for a tensor").at(extra)
    return _built(tree, found, "marked", limits_or_default(limits))


def tree_for(parser: Parser, expected: Expected | None) -> Tree | None:
    """The tree to build, checked as far as it can be without tensors. A flat `like` needs none."""
    if expected and not expected.tree:
        return None
    if parser.tree is None:
        if expected and expected.tree and _plain_values(expected.tree):
            error = MismatchError("expected values that are not tensors, but the message has none")
            raise error.advise("flat", "flat=True gives its tensors by path")
        return expected.tree if expected else None
    tree = parser.tree.read(list(parser.keys))
    _built(tree, {}, "dry", parser.limits)
    if expected and expected.tree:
        check_places(tree, expected.tree.places())
    return tree


def check_places(tree: Tree, places: Mapping[Key, Place]) -> None:
    """Names are only text, so equal ones do not show that a tensor lies where it should."""
    found = tree.places()
    for key in tree.names:
        if key not in found or found[key] != places.get(key):
            why = "the message's nested structure has a tensor in another place than expected"
            raise MismatchError(why).at(key)


def nested(
    tree: Tree, tensors: Mapping[Key, Any], expected: Expected | None, limits: Limits
) -> Any:
    if not expected:
        return _built(tree, tensors, "marked", limits)
    return restored(expected.nested, _built(tree, tensors, "plain", limits))


def nested_out(tree: Tree, out: Expected, limits: Limits) -> Any:
    """`out` itself, but for a copy of each container in which the message has other values."""
    return restored(out.nested, _built(tree, out.tensors, "plain", limits), reuse=True)


def refuse_converted(expected: Expected, why: str) -> None:
    for key, place in expected.tree.places().items() if expected.tree else ():
        if kind := next((step for step in place if step in CONVERTED), None):
            raise InputError(f"a {kind.removeprefix('torch.')} tensor {why}").at(key)


class Template:
    """A nested `like` without its tensors, for sums. Its other values cannot be added up, so every
    message must have the same."""

    def __init__(self, like: Expected, tree: Tree) -> None:
        refuse_converted(like, "cannot be added up")
        self._tree, self._places, self._values = tree, tree.places(), _plain_values(tree)
        self._like = nested(tree, dict.fromkeys(tree.names, np.empty(0)), like, Limits())

    def check(self, tree: Tree) -> None:
        check_places(tree, self._places)
        for place, value in _plain_values(tree).items():
            if self._values.get(place) != value:
                raise MismatchError(
                    f"the message has another value than like at {quoted('/'.join(place))}, and "
                    "only tensors are added up: make it one, or send it as metadata"
                )

    def filled(self, sums: Mapping[Key, Any]) -> Any:
        """A tensor that no message has held is None."""
        tensors = {key: sums.get(key) for key in self._tree.names}
        return restored(self._like, _built(self._tree, tensors, "plain", Limits()))


def _plain_values(tree: Tree) -> dict[tuple[str, ...], str]:
    """None is no value: it is where a tensor might be, as a gradient that was not computed."""
    leaves = tree.leaves()
    return {at: as_text(one) for at, one in leaves if one is not None and type(one) is not Leaf}


def _built(tree: Tree, tensors: Mapping[Key, Any], mode: Mode, limits: Limits) -> Any:
    try:
        return build(tree, [tensors.get(key) for key in tree.names], mode, _spender(limits))
    except MemoryError:
        raise out_of_memory() from None


def _spender(limits: Limits) -> Callable[[int], None]:
    spent = 0

    def spend(size: int) -> None:
        nonlocal spent
        if (spent := spent + size) > limits.max_bytes:
            raise limits.exceeded("max_bytes", spent)

    return spend
