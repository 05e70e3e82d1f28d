"""Trees of nested structures. An input is a tree's root node, and gets a message built around
it."""

import io
import json
import warnings
import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

import gradwire as gw
from gradwire.format.tree import _Reader, write_tree
from gradwire.format.wire.fields import Cursor
from spec.vectors.run import DIRECTORY

from ..forge import ids, records
from ..forge.fields import varint
from ..forge.reading import split
from .common import attempt, refused

_MOST = 1 << 30
_LIMITS = gw.Limits(max_bytes=1 << 18)
_TIGHT = gw.Limits(max_bytes=200, max_tree_bytes=40, max_tree_nodes=8)
# The first two are equal, so that they can be tied.
_TENSORS = (
    *(np.eye(4, dtype="f"), np.eye(4, dtype="f"), np.arange(6, dtype="i1").reshape(2, 3)),
    *(np.arange(4, dtype="u1"), np.array(1.5), np.empty((1 << 40, 0), "f")),
)


def prepare() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def _message(root: bytes) -> bytes:
    """With the count of nodes and of tensors that the tree has, as far as it can be read."""
    reader = _Reader(Cursor(memoryview(root), 0, _LIMITS), _MOST)
    with suppress(gw.DecodeError):
        reader.nodes(1, 1)
    choice = zlib.crc32(root)
    size = _MOST - reader.left + (choice % 61 == 0) - (choice % 61 == 1)
    count = min(reader.tensors + (choice % 61 == 2), 50)
    plain = gw.encode({str(n): _TENSORS[n % len(_TENSORS)] for n in range(count)}, "raw")
    tree, half = varint(min(max(size, 0), 1 << 63)) + root, choice % 7
    pieces = [(129, b"TREE" + piece) for piece in (tree[:half], tree[half:])]
    return records.message([*pieces, *(r for r in split(plain) if r[0] != ids.END)], ids.MAPPING)


def check(root: bytes) -> None:
    data = _message(root)
    limits = _LIMITS if zlib.adler32(root) % 8 else _TIGHT
    flat = attempt(gw.decode, data, flat=True)
    assert not refused(flat)
    verdict = attempt(gw.verify, data, limits=limits)
    found = attempt(gw.decode, data, framework="torch", limits=limits)
    streamed = attempt(gw.load, io.BytesIO(data), framework="torch", limits=limits)
    assert refused(found) == refused(streamed)
    assert refused(found) or not refused(verdict)
    attempt(gw.decode, data, limits=limits)
    like = {"0": [_TENSORS[0]], "step": 1}
    attempt(gw.decode, data, like=like)
    if refused(tree := attempt(lambda: gw.inspect(data).tree)):
        assert refused(found)
        return
    # A tree that was read is written again as one that reads the same.
    written = write_tree(tree)
    assert write_tree(gw.inspect(gw.encode(flat, tree=tree)).tree) == written
    attempt(gw.Accumulator({"0": _TENSORS[0], "more": [1]}).add, data)


def seeds() -> Iterator[bytes]:
    prepare()
    eye, codes = torch.eye(4), torch.arange(6.0).reshape(2, 3)
    scales, zeros = torch.tensor([0.5, 1.0]), torch.tensor([0, 1])
    state = OrderedDict(w=torch.nn.Parameter(eye))
    state._metadata = {"": {"version": 1}}  # type: ignore[attr-defined]
    structures: list[Any] = [
        {"0": eye, "more": [1]},
        {"a": [None, True, False, -3, 1 << 70, 0.5, "é\ud800", b"x"], 7: (eye,), (1, 2): {}},
        [{1, "a"}, frozenset({2.5}), Counter(a=1), 1j, bytearray(b"y"), io.BytesIO(b"z")],
        [state, eye, eye, eye, np.float64(1)],
        [torch.Size([2]), torch.device("cuda", 1), torch.int8, torch.empty(2, device="meta")],
        [{torch.ones(2): 1}, eye.untyped_storage(), eye._typed_storage()],
        [eye.to_sparse(), eye.to_sparse_bsr((2, 2)), eye, eye, eye, eye.to_sparse_csr()],
        [eye.to_sparse_csr(), eye.to_sparse_csc()],
        [eye, eye, torch.quantize_per_tensor(codes, 0.5, 1, torch.qint8)],
        [eye, eye, torch.quantize_per_channel(codes, scales, zeros, 0, torch.qint8)],
        [torch.nested.nested_tensor([eye, eye])],
        [[[[[[[[[[[[[[[[[[[[[[[[[[[[[[1]]]]]]]]]]]]]]]]]]]]]]]]]]]]]],
    ]
    trees = [write_tree(gw.flatten(structure)[1]).data for structure in structures]
    for vector in json.loads((DIRECTORY / "trees.json").read_text()):
        trees.append(bytes.fromhex(vector.get("tree", "")))
    for tree in trees:
        cursor = Cursor(memoryview(tree), 0, _LIMITS)
        with suppress(gw.DecodeError):
            cursor.varint("size")
            yield bytes(cursor.body[cursor.at :])
    yield b"\x09\x01" * 150 + b"\0"
