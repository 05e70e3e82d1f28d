"""The reference and the package read a tree as spec/tree.md says, on vectors and generated
trees."""

import hashlib
import json
import random
import re
from collections import Counter

import pytest

import gradwire as gw
from fuzz.forge import ids, records, tensors
from fuzz.forge.fields import varint, zigzag
from spec.reference import Limits
from spec.reference.records import read_records
from spec.reference.tree import CLASS_OF, TreeRefusal, find_tree, read_tree
from spec.vectors.run import DIRECTORY

VECTORS = json.loads((DIRECTORY / "trees.json").read_text())
SPEC = (DIRECTORY.parent / "tree.md").read_text(encoding="utf-8")
ERRORS = {"corrupt": gw.CorruptError, "unsupported": gw.UnsupportedError, "limit": gw.LimitError}
each_vector = pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["comment"])


def tensor_record(number):
    return ids.TENSOR, tensors.tensor(ids.UINT8, [2, 2], number=number, name=b"%d" % number)


def message(tree, count):
    pieces = [(129, b"TREE" + tree[at : at + 2**23]) for at in range(0, len(tree) or 1, 2**23)]
    return records.message([*pieces, *map(tensor_record, range(count))], ids.MAPPING)


def tree_of(data):
    return find_tree(read_records(data, data[4], Limits()))


def reference(tree, count, **limits):
    """Give the nodes, or the name of the refusal."""
    try:
        return read_tree(tree, count, **limits)
    except TreeRefusal as refusal:
        return refusal.name


def package(data, *, build, **limits):
    """Give the nodes that the package writes again, or the name of its refusal.

    `inspect` builds nothing, so the rule on equal keys needs `build`.
    """
    try:
        tree = gw.inspect(data, limits=gw.Limits(**limits)).tree
        if build:
            pytest.importorskip("torch")
            gw.decode(data, framework="torch", limits=gw.Limits(**limits))
    except gw.DecodeError as error:
        assert isinstance(error, ERRORS[CLASS_OF[error.refusal]])
        return error.refusal
    if tree is None:
        return None
    flat = gw.decode(data, flat=True)
    # The reference's refusal must fail the test here, and not pass for the package's own.
    return read_tree(tree_of(gw.encode(flat, tree=tree)), len(flat))


def expected(vector):
    return vector.get("refusal") or vector["nodes"]


def tree_in(vector):
    if "message" in vector:
        return tree_of(bytes.fromhex(vector["message"]))
    return bytes.fromhex(vector["tree"]) + bytes(vector.get("zeros", 0))


@each_vector
def test_the_reference(vector):
    tree, limits = tree_in(vector), vector.get("limits", {})
    found = None if tree is None else reference(tree, vector["tensors"], **limits)
    assert found == expected(vector)


@each_vector
def test_the_package(vector):
    data = bytes.fromhex(vector.get("message", "")) or message(tree_in(vector), vector["tensors"])
    assert package(data, build=True, **vector.get("limits", {})) == expected(vector)


def test_vectors_are_only_added():
    """A comment may be improved."""
    fixed = json.dumps([vector | {"comment": ""} for vector in VECTORS[:209]], sort_keys=True)
    assert hashlib.sha256(fixed.encode()).hexdigest()[:16] == "7486f2a8e6e20814"


def test_every_refusal_and_type_of_the_spec_has_a_vector():
    refusals = {vector["refusal"] for vector in VECTORS if "refusal" in vector}
    assert refusals == set(re.findall(r"\[`([a-z-]+)`\]", SPEC)) == set(CLASS_OF)
    unassigned = int(re.search(r"Types from (\d+) on", SPEC)[1])
    nodes = {node for vector in VECTORS for node in vector.get("nodes") or ()}
    assert nodes >= {f"typed {number}" for number in range(unassigned)}


class Grower:
    """Makes one tree. A node now and then takes the place of the one that its form calls for."""

    def __init__(self, rng):
        self.rng = rng
        self.size = self.tensors = 0
        # A first tensor gives a tied one something to be tied to.
        root = self.make([self.tensor, self.any]) if rng.random() < 0.3 else self.any()
        self.tree = varint(self.size) + root

    def node(self, tag, fields=b""):
        self.size += 1
        return bytes([tag]) + fields

    def make(self, form):
        """A function makes its own node, a tuple is a choice, and anything else is itself."""
        if self.rng.random() < 0.02:
            return self.any(depth=1)
        match form:
            case None | bool():
                return self.node([None, False, True].index(form))
            case int():
                return self.integer(form)
            case float():
                return self.node(5, self.rng.randbytes(8))
            case str():
                text = form.encode("utf-8", "surrogatepass")
                return self.node(6, varint(len(text)) + text)
            case bytes():
                return self.node(7, varint(len(form)) + form)
            case list():
                return self.node(9, varint(len(form)) + b"".join(map(self.make, form)))
            case tuple():
                return self.make(self.rng.choice(form))
        return form()

    def integer(self, value):
        v = zigzag(value)
        if v < 2**64 and self.rng.random() < 0.8:
            return self.node(3, varint(v))
        length = (v.bit_length() + 7) // 8 + self.rng.choice([0, 1, 60, 125])
        return self.node(4, varint(length) + v.to_bytes(length, "little"))

    def tensor(self):
        self.tensors += 1
        return self.node(8)

    def keyed(self, key, *value):
        """Make a map, or a set if there is no form for values."""
        n = self.rng.randrange(4)
        keys = [self.make(key) for _ in range(n)]
        values = [self.make(value) for _ in range(n if value else 0)]
        return self.node(10 if value else 11, varint(n) + b"".join(keys + values))

    def typed(self, number, depth):
        def of(*numbers):
            return lambda: self.typed(self.rng.choice(numbers), depth)

        def item():
            return self.any(depth - 1)

        count = (0, 1, 1, 2, 2, 3, -1, 2**63 - 1, 2**63)
        shape = ([], [count], [2, count])
        values = (self.tensor, of(18))
        wrapped = (self.tensor, self.tensor, of(2, 7, 8, *range(12, 21)))
        scales = [(None, 0), (0.5, of(18)), (3, of(18))]
        form = {
            0: [item] * self.rng.randrange(3),
            1: lambda: self.keyed(LEAVES),
            2: lambda: self.keyed(LEAVES, item),
            3: lambda: self.keyed(LEAVES, count),
            4: [0.5, 0.5],
            5: b"ab",
            6: [b"ab", count],
            7: self.tensor,
            8: [wrapped, lambda: self.keyed(("a", "b", "_c", "d", "__e"), item)],
            9: [INTEGERS, INTEGERS],
            10: "cpu",
            11: "bfloat16",
            12: wrapped,
            13: wrapped,
            14: [self.tensor, (0, 0, 1)],
            15: [values, "sparse_bsr", count, (None, [count, count])],
            16: [values, "quint8", shape, *scales],
            17: [values] * self.rng.randrange(3),
            18: ([b"ab", "int16", []], [b"ab", "uint8", [2]], [b"abcd", "uint8", shape]),
            19: [b"ab", (None, "int16")],
            20: ["float32", shape],
        }[number]
        return self.node(12, bytes([number]) + self.make(form))

    def any(self, depth=3):
        if depth <= 0:
            return self.make((LEAVES, self.tensor))

        def item():
            return self.any(depth - 1)

        def typed():
            return self.typed(self.rng.randrange(21), depth)

        def keyed():
            return self.keyed((LEAVES, LEAVES, item), *[item] * self.rng.randrange(2))

        return self.make((LEAVES, [item] * self.rng.randrange(4), keyed, typed, typed))


INTEGERS = (0, 1, 2, -1, 300, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1)
LEAVES = (None, False, True, INTEGERS, INTEGERS, 0.5, "", "é\U0001f600", "\ud83d\ude00", b"\xff")


def mutated(tree, rng):
    """Change, drop or add one byte."""
    at = rng.randrange(len(tree))
    byte = rng.choice([rng.randrange(22), rng.randrange(256), tree[at] ^ 1 << rng.randrange(8)])
    new, old = rng.choice([(1, 1), (1, 1), (0, 1), (1, 0)])
    return tree[:at] + bytes([byte]) * new + tree[at + old :]


def cases(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        grown = Grower(rng)
        for tree in (grown.tree, mutated(grown.tree, rng), mutated(grown.tree, rng)):
            yield tree, grown.tensors


def test_generated_trees_are_read_alike():
    outcomes = Counter()
    for tree, count in cases(range(2000)):
        ours = reference(tree, count)
        refused = isinstance(ours, str)
        # Building a good tree may break a rule of Python or torch, which the reference leaves out.
        theirs = package(message(tree, count), build=refused)
        # With several faults, either may name any.
        assert isinstance(theirs, str) if refused else theirs == ours, (tree.hex(), count)
        outcomes[refused] += 1
    assert min(outcomes[True], outcomes[False]) > 1500
