"""How tensors are cut, and what is made of a manifest that is not as it should be."""

import hashlib
import json
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sync_kit import bits, history, model

import gradwire as gw
from gradwire.sync import StoreError, manifest
from gradwire.sync.layout import Box, Layout, Shard, plan_layout


@given(st.lists(st.integers(0, 40), max_size=4), st.integers(1, 4), st.integers(0, 3))
def test_every_element_is_in_one_small_cell_of_a_rank_that_holds_it(shape, ranks, axis):
    shape, held = tuple(shape), []
    for rank in range(ranks):
        start, stop = [0] * len(shape), list(shape)
        if axis < len(shape):
            start[axis], stop[axis] = (shape[axis] * n // ranks for n in (rank, rank + 1))
        box = Box(tuple(start), tuple(stop))
        held.append({"w": Shard("float32", shape, None if 0 in box.shape else box, "w", True)})
    planned, owners = plan_layout(held)
    layout, counts = Layout.parse(planned.text), np.zeros(shape, int)
    for part, cells in enumerate(layout.parts):
        box = cells["w"].box
        box.of(counts)[...] += 1
        assert held[owners[part]]["w"].box.holds(box)
        assert layout.part_size(part) <= max(16_000, counts.size * 4 // 32)
    assert (counts == 1).all()


def edited(place, field, edit):
    path = f"{place.root}/revisions/000000000002.gw"
    data = place.fs.cat_file(path)
    head, contents = gw.inspect(data).metadata, manifest.unpack(data)
    if field in contents:
        rows = json.loads(contents[field])
        edit(rows)
        contents[field] = json.dumps(rows).encode()
    else:
        head[field] = edit
    place.fs.pipe_file(path, manifest.pack(contents, head))


def setting(row, key, value):
    return lambda rows: rows[row].__setitem__(key, value)


EDITS = [
    ("history", setting(0, "token", "../../../elsewhere")),
    ("history", setting(0, "token", "0123456789abcdef\n")),
    ("history", setting(0, "number", -1)),
    ("history", setting(0, "number", 2)),
    ("history", setting(0, "snapshot", "1")),
    ("history", setting(0, "snapshot", None)),
    ("history", setting(1, "digest", "0" * 32)),
    ("history", list.clear),
    ("tensors", setting(0, 0, [])),
    ("tensors", setting(0, 0, ["scale"])),
    ("tensors", setting(0, 2, [[0, 2**62], [0, 2**62]])),
    ("tensors", setting(0, 2, [[1, 0]])),
    ("tensors", setting(0, 3, [10**15])),
    ("tensors", setting(0, 3, [True])),
    ("tensors", setting(1, 3, [0, 0, 0])),
    ("tensors", lambda rows: rows.append(None)),
    ("id", "000000000001-0123456789abcdef"),
    ("series", 3),
    ("files", [9, "digest"]),
    ("files", "../elsewhere"),
    ("store", 0),
]


@pytest.mark.parametrize("field, edit", EDITS)
def test_a_wrong_manifest_is_refused_and_changes_nothing(place, field, edit):
    publisher = place.publisher()
    for state in history(2):
        publisher.publish(state)
    edited(place, field, edit)
    subscriber = place.subscriber(model(7))
    with pytest.raises(StoreError):
        subscriber.update()
    assert bits(subscriber.weights) == bits(model(7))


def test_a_newer_store_is_neither_read_nor_written(place):
    publisher = place.publisher()
    publisher.publish(model()), publisher.publish(model())
    edited(place, "store", 2)
    for use in place.latest, place.publisher, place.subscriber().update:
        with pytest.raises(gw.UnsupportedError, match="version 2"):
            use()


def test_a_new_publisher_gets_past_a_damaged_manifest(place):
    place.publisher().publish(model())
    place.flip(f"{place.root}/revisions/000000000001.gw")
    subscriber = place.subscriber()
    with pytest.raises(StoreError, match=r"000000000001\.gw is damaged"):
        subscriber.update()
    with pytest.warns(gw.GradwireWarning):
        assert place.publisher().publish(model(1)) == 2
    assert (subscriber.update(), bits(subscriber.weights)) == (2, bits(model(1)))


@pytest.mark.parametrize("base", [True, False])
def test_a_store_can_be_read_from_its_documentation_alone(place, base):
    """The layout is permanent, so this uses none of gradwire.sync to read it."""
    states, publisher, root = history(2), place.publisher(base=base), Path(place.url)
    for state in states:
        publisher.publish(state | {"head": state["embedding"]}, {"a": 1}, files={"f": b"text"})
    data = (root / "revisions/000000000002.gw").read_bytes()
    contents = {name: array.tobytes() for name, array in gw.decode(data).items()}
    first, second = json.loads(contents["history"])
    old, new = (f"{entry['number']:012}-{entry['token']}" for entry in (first, second))
    assert gw.inspect(contents["metadata"]).metadata == {"a": 1}
    files = (root / "data" / old / "files.gw").read_bytes()
    assert gw.decode(files)["f"].tobytes() == b"text"
    assert gw.inspect(data).metadata == {
        "store": 1,
        "id": new,
        "series": first["token"],
        "files": [1, hashlib.sha256(files).hexdigest()],
    }
    parts, size = [], 0
    for number, path in enumerate(sorted((root / "data" / old).glob("snapshot-*"))):
        patch = (root / "data" / new / f"patch-{number:05}.gw").read_bytes()
        assert gw.inspect(patch).metadata == {"part": f"{new}/patch-{number:05}"}
        parts.append(gw.decode(patch, base=gw.load(path), follows=None if base else old))
        size += len(patch)
    assert (first["patch"], second["patch"], second["snapshot"]) == (None, size, None)
    assert second["base"] is base
    checks = np.array([gw.checksum(cell) for part in parts for cell in part.values()], "<u4")
    assert second["digest"] == hashlib.sha256(checks).hexdigest()[:32]
    found = {}
    for names, dtype, cuts, places in json.loads(contents["tensors"]):
        whole = np.empty([axis[-1] for axis in cuts], gw.numpy_dtype(dtype))
        for cell, part in zip(product(*map(pairwise, cuts)), places, strict=True):
            whole[tuple(slice(*ends) for ends in cell)] = parts[part][names[0]]
        found |= dict.fromkeys(names, whole)
    assert bits(found) == bits(states[1] | {"head": states[1]["embedding"]})
