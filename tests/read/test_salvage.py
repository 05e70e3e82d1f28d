"""Salvage loses no more than it must, accounts for it, and never gives a wrong value."""

import random
from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import pytest

import gradwire as gw
from fuzz.decoders import keyed
from fuzz.forge import blocks, fields, ids, records, tensors
from fuzz.generate import generate
from fuzz.targets.salvage import assert_truthful
from gradwire import LostBytes


def salvage_checked(data, truth, base=None, follows=None):
    found = gw.salvage(data, base=base, follows=follows)
    assert_truthful(found, truth)
    return found


def flipped(data, at, mask=0x55):
    return data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :]


def record_starts(data):
    return [field.offset for field in gw.annotate(data) if field.name == "record link"]


def numbered(count, first=0):
    return {f"t{n}": np.full(2, n + first, np.uint8) for n in range(count)}


def test_one_damaged_byte_loses_at_most_one_tensor():
    truth = {chr(n + 1): np.uint8(n)[...] for n in range(100)}
    data = gw.encode(truth, metadata={"step": 1})
    for at in range(len(data)):
        found = salvage_checked(flipped(data, at, 1 << at % 8), truth)
        assert len(found.intact) >= 99, at
        (lost,) = found.lost_bytes
        assert at in lost.found and len(lost.found) < 40


@pytest.mark.parametrize("structure", [dict, list])
def test_one_damaged_byte_in_a_difference(structure):
    base, truth = numbered(4), numbered(4, first=7)
    if structure is list:
        base, truth = list(base.values()), list(truth.values())
    data = gw.encode(truth, base=base, metadata={"step": 1})
    first_tensor = record_starts(data)[2]
    for at in range(len(data)):
        found = salvage_checked(flipped(data, at), keyed(truth), base)
        assert len(found.intact) >= (4 if at < first_tensor else 3), at


def test_a_wrong_base_gives_no_values():
    rng = np.random.default_rng(0)
    base = rng.integers(0, 1 << 30, 64)
    data = gw.encode(base + 1, base=base)
    assert gw.inspect(data).tensors[0].based
    for at in range(len(data)):
        assert not gw.salvage(flipped(data, at), base=base + 2).intact
    assert "base=" in gw.salvage(data).lost_tensors[0].reason


@pytest.mark.parametrize("size", [1, 5, 13, 70])
def test_missing_and_inserted_bytes_lose_only_the_tensors_they_touch(size):
    truth = numbered(8)
    data = gw.encode(truth)
    starts = record_starts(data)
    for at in range(len(data) - size):
        touched = sum(a < at + size and at < b for a, b in pairwise(starts))
        found = salvage_checked(data[:at] + data[at + size :], truth)
        assert len(found.intact) >= 8 - touched or at + size > starts[-1], at
        found = salvage_checked(data[:at] + b"\xa5" * size + data[at:], truth)
        assert len(found.intact) >= 7, at


def test_several_faults_of_different_kinds():
    truth = numbered(40)
    data = gw.encode(truth)
    at = record_starts(data)
    data = data[: at[30] + 2] + data[at[30] + 9 :]
    data = flipped(data, at[20])
    data = data[: at[10] + 15] + bytes(300) + data[at[10] + 15 :]
    found = salvage_checked(data, truth)
    assert [run.numbers for run in found.lost_tensors] == [range(n, n + 1) for n in (10, 20, 30)]


def test_the_account_of_bytes():
    truth = numbered(4)
    data = gw.encode(truth)
    a, b, c, _, end = record_starts(data)
    size = len(data)
    for damaged, lost in [
        (data, ()),
        (data[:b] + data[c:], (LostBytes(range(b, b), b, c),)),
        (data[:b] + b"xyz" + data[b:], (LostBytes(range(b, b + 3), b, b),)),
        (data[:c] + data[a:], (LostBytes(range(c, 2 * c - a), c, c),)),
        (b"xyz" + data, (LostBytes(range(3), 0, 0),)),
        (data + data, (LostBytes(range(size, 2 * size), size, size),)),
        (data[:-1], (LostBytes(range(end, size - 1), end, None),)),
    ]:
        assert salvage_checked(damaged, truth).lost_bytes == lost
    assert gw.salvage(data).all_tensors_intact
    assert gw.salvage(data[:-1]).count is None and not gw.salvage(data[:-1]).all_tensors_intact


def nested(shared, after):
    """An outer message that stores one with the same names, and `shared` equal tensors first."""
    inner = gw.encode(numbered(shared + 3, first=100) | numbered(shared))
    truth = numbered(shared + 1 + after) | {f"t{shared}": np.frombuffer(inner, np.uint8)}
    data = gw.encode(truth, "lossless + coder(none)")
    assert inner in data
    return data, truth, inner


@pytest.mark.parametrize("shared", [0, 1])
@pytest.mark.parametrize("after", [0, 2])
def test_a_stored_message_is_never_taken_for_the_outer_one(shared, after):
    data, truth, inner = nested(shared, after)
    begins = data.index(inner)
    for at in range(len(data)):
        assert len(salvage_checked(flipped(data, at), truth).intact) >= len(truth) - 1
        salvage_checked(data[:at] + b"\0" + data[at:], truth)
        # The outer message is cut where the stored one ends, whose end record then ends the data.
        if at < begins:
            salvage_checked(flipped(data, at)[: begins + len(inner)], truth)
    for start in range(0, begins + 8, 3):
        for stop in range(start + 1, begins + 70):
            salvage_checked(data[:start] + data[stop:], truth)


@pytest.mark.parametrize("shared", [0, 1])
def test_a_message_stored_across_segments_is_not_moved_into_place_by_a_loss(shared):
    def stored(number, data, size):
        parts = [
            tensors.segment(
                blocks.raw(ids.UINT8, data[at : at + size]),
                extent=(at, len(data[at : at + size])),
                last=at + size >= len(data),
            )
            for at in range(0, len(data), size)
        ]
        first = tensors.tensor(ids.UINT8, [len(data)], [ids.REPLACE], parts[0], number=number)
        later = [(ids.SEGMENT, tensors.later_segment(number, part)) for part in parts[1:]]
        return [(ids.TENSOR, first), *later]

    front = stored(0, b"xy", 2) * shared
    others = [stored(shared + n, bytes([9, n]), 2)[0] for n in range(8)]
    inner = records.message(front + others, ids.LIST)
    data = records.message(front + stored(shared, inner, 110), ids.LIST)
    truth, begins = keyed(gw.decode(data)), data.index(inner[:6], 1)
    # Each segment's header moves the stored message on by about 19 bytes.
    for size in range(begins, begins + 42):
        for at in range(0, len(data) - size - 20, 5):
            salvage_checked(data[:at] + data[at + size :], truth)


def test_the_next_message_on_a_stream_is_not_taken_for_the_rest():
    truth = numbered(3)
    first, second = gw.encode(truth), gw.encode(numbered(9, first=50) | numbered(1))
    for size in range(6, len(first)):
        salvage_checked(first[:size] + second, truth)


def test_records_of_a_sibling_message_are_passed_over():
    truth = numbered(8)
    data, sibling = gw.encode(truth), gw.encode(numbered(8, first=50))
    at = record_starts(data)
    assert at == record_starts(sibling)
    found = salvage_checked(data[: at[2]] + sibling[at[2] : at[5]] + data[at[5] :], truth)
    assert [run.numbers for run in found.lost_tensors] == [range(2, 5)]


def segmented(layers, transform=b""):
    """A tensor of 12 values whose layers each have three segments."""
    parts = [
        tensors.segment(
            blocks.raw(ids.FLOAT32, fields.reals([start + 1.0] * 4)),
            extent=(start, 4),
            layer=layer,
            last=(layer, start) == (len(layers) - 1, 8),
        )
        for layer in range(len(layers))
        for start in (0, 4, 8)
    ]
    first = tensors.tensor(ids.FLOAT32, [12], layers, parts[0], name=b"w", transform=transform)
    later = [(ids.SEGMENT, tensors.later_segment(0, part)) for part in parts[1:]]
    return records.message([(ids.TENSOR, first), *later], ids.MAPPING)


@pytest.mark.parametrize(
    ("layers", "transform", "lost", "ranges"),
    [
        ([ids.REPLACE], b"", 1, (range(4), range(8, 12))),
        ([ids.REPLACE], b"", 2, (range(8),)),
        ([ids.ADD, ids.ADD], b"", 2, (range(8),)),
        ([ids.ADD, ids.ADD], b"", 3, (range(4, 12),)),
        ([ids.ADD, ids.REPLACE], tensors.dct(4), 4, (range(4), range(8, 12))),
        ([ids.ADD], tensors.rotate(3, 1), 1, None),
    ],
)
def test_a_lost_segment_spoils_only_what_it_could_reach(layers, transform, lost, ranges):
    data = segmented(layers, transform)
    found = salvage_checked(flipped(data, record_starts(data)[lost] + 14), gw.decode(data))
    assert not found.intact
    if ranges:
        assert found.partial["w"].ranges == ranges
    else:
        assert [run.name for run in found.lost_tensors] == ["w"]


def test_generated_messages_under_random_damage():
    for seed in range(300):
        rng = random.Random(seed)
        data, base, _, state = generate(seed)
        base = base and gw.decode(base)
        truth = keyed(gw.decode(data, base=base, follows=state))
        whole = salvage_checked(data, truth, base, state)
        assert whole.all_tensors_intact and not whole.lost_bytes
        for _ in range(6):
            at, gone, added = rng.randrange(len(data)), rng.randrange(30), rng.randrange(3)
            salvage_checked(
                data[:at] + rng.randbytes(added) + data[at + gone :], truth, base, state
            )


def test_limits_cost_only_the_tensors_that_pass_them():
    data = gw.encode({"small": np.ones(2), "large": np.ones(99), "last": np.ones(2)})
    found = gw.salvage(data, limits=gw.Limits(max_bytes=64))
    assert list(found.intact) == ["small", "last"]
    assert found.lost_tensors[0].name == "large" and "max_bytes" in found.lost_tensors[0].reason


def test_a_newer_format_is_refused():
    for data in records.Chain(records.preamble(1, version=3)).end(), records.message([(9, b"")]):
        with pytest.raises(gw.UnsupportedError):
            gw.salvage(data)


def test_the_result_cannot_pass_for_a_decoded_message():
    found = gw.salvage(gw.encode(numbered(2), metadata={"step": 3}))
    assert not isinstance(found, Mapping) and not hasattr(found, "__getitem__")
    assert (found.structure, found.metadata) == ("mapping", {"step": 3})
    assert gw.salvage(b"").count is None and not gw.salvage(bytes(99)).intact


@pytest.mark.parametrize("names", [(0, 1), ("a", "")])
@pytest.mark.parametrize("stated", range(3))
def test_a_preamble_that_no_link_proves_does_not_name_a_tensor(names, stated):
    tensors = [np.zeros(4, np.float32), np.ones(4, np.float32)]
    data = bytearray(gw.encode(dict(zip(names, tensors, strict=True)) if names[0] else tensors))
    data[5] = stated
    data[6] ^= 1
    found = gw.salvage(data)
    assert (found.structure, list(found.intact)) == (None, [1])
    assert found.intact[1].tolist() == [1] * 4


def test_a_record_that_the_parser_refuses_costs_its_tensor_for_the_same_reason():
    def stored(number, name, dtype=ids.UINT8):
        segment = tensors.segment(blocks.raw(ids.UINT8, b"x"))
        body = tensors.tensor(dtype, [1], [ids.REPLACE], segment, number=number, name=name)
        return ids.TENSOR, body

    after_last = ids.SEGMENT, tensors.later_segment(1, tensors.segment(blocks.raw(ids.UINT8, b"y")))
    for faulty, name in [
        ([stored(1, b"a")], "a"),
        ([stored(1, b"\xff")], None),
        ([stored(1, b"b", dtype=99)], "b"),
        ([stored(1, b"b"), after_last], "b"),
    ]:
        data = records.message([stored(0, b"a"), *faulty, stored(2, b"c")], ids.MAPPING)
        with pytest.raises(gw.DecodeError) as refusal:
            gw.decode(data)
        found = gw.salvage(data)
        (lost,) = found.lost_tensors
        assert (list(found.intact), lost.numbers, lost.name) == (["a", "c"], range(1, 2), name)
        assert lost.reason.startswith(refusal.value.args[0])
