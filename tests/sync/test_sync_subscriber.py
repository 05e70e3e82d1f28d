"""Routes, drift, damage, ties and waiting."""

import copy
import threading
import tracemalloc

import numpy as np
import pytest
from sync_kit import bits, blank, history, model, train

import gradwire as gw
from gradwire.sync import StoreError, layout, subscriber


@pytest.fixture(params=["in place", "a part at a time"])
def either_way(request, monkeypatch):
    if request.param != "in place":
        monkeypatch.setattr(subscriber, "_EXPANSION", 10**9)


def published(place, states, **options):
    publisher = place.publisher(**options)
    for state in states:
        publisher.publish(state)
    return publisher


@pytest.mark.parametrize("held", [0, 2, 3])
def test_weights_that_are_a_revision_need_no_snapshot(place, held, either_way):
    states = history(4)
    published(place, states)
    place.fs.rm(place.files("snapshot"))
    follower = place.subscriber(copy.deepcopy(states[held]))
    assert (follower.update(), bits(follower.weights)) == (4, bits(states[3]))


def test_a_snapshot_is_written_and_taken_when_it_is_cheaper(place):
    weights, publisher, follower = model(), place.publisher(keep=5), place.subscriber()
    publisher.publish(weights)
    follower.update()
    for seed in range(1, 5):
        publisher.publish(model(seed))
    assert len(place.revisions_with("snapshot")) >= 3
    place.read.clear()
    assert (follower.update(), bits(follower.weights)) == (5, bits(model(4)))
    assert sum(place.read) < 2.2 * sum(map(place.fs.size, place.files("snapshot", 1)))


@pytest.mark.parametrize("name", ["embedding", "scale"])
@pytest.mark.parametrize("when", ["before", "after fetch"])
@pytest.mark.parametrize("where", ["one element", "every element"])
def test_drift_is_mended(place, name, when, where, either_way):
    states, follower = history(2), place.subscriber()
    publisher = published(place, states[:1])
    follower.update()
    publisher.publish(states[1])
    if when == "after fetch":
        assert follower.fetch() == 2
    follower.weights[name].reshape(-1)[: 1 if where == "one element" else None] = 3
    assert (follower.update(), bits(follower.weights)) == (2, bits(states[1]))


def test_drift_with_no_snapshot_raises_and_changes_nothing(place, either_way):
    states, follower = history(3), place.subscriber()
    publisher = published(place, states[:1])
    follower.update()
    publisher.publish(states[1]), publisher.publish(states[2])
    place.flip(place.files("snapshot")[-1])
    follower.weights["scale"][()] = 3
    before = bits(follower.weights)
    with pytest.raises(StoreError, match="snapshot of revision 1"):
        follower.update()
    assert (bits(follower.weights), follower.revision) == (before, None)


def test_verify_finds_drift_when_nothing_is_new(place):
    published(place, [model()])
    follower = place.subscriber()
    assert not follower.verify()
    follower.update()
    array = follower.weights["fc.bias"]
    assert follower.verify()
    array[0] += 1
    assert (follower.verify(), follower.revision, follower.update()) == (False, None, 1)
    assert array.tobytes() == model()["fc.bias"].tobytes()


def rewritten(place, path):
    """A sound message that belongs in that place, but has other values."""
    data = place.fs.cat_file(path)
    return gw.encode(blank(gw.decode(data)), metadata=gw.inspect(data).metadata)


DAMAGE = {
    "flipped": lambda place, path: place.flip(path),
    "missing": lambda place, path: place.fs.rm(path),
    "cut": lambda place, path: place.fs.pipe_file(path, place.fs.cat_file(path)[:-9]),
    "empty": lambda place, path: place.fs.pipe_file(path, b""),
    "huge": lambda place, path: place.fs.pipe_file(path, bytes(1 << 20)),
    "a folder": lambda place, path: (place.fs.rm(path), place.fs.mkdir(path)),
    "moved": lambda place, path: place.fs.copy(place.files("snapshot", 1)[-1], path),
    "rewritten": lambda place, path: place.fs.pipe_file(path, rewritten(place, path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_snapshot_is_passed_over_or_leaves_the_weights_alone(place, damage):
    states = history(3)
    published(place, states, snapshot_every=2)
    DAMAGE[damage](place, place.files("snapshot", 3)[-1])
    follower = place.subscriber(model(7))
    assert (follower.update(), bits(follower.weights)) == (3, bits(states[2]))
    place.fs.rm(place.files("patch", 2)[0])
    follower = place.subscriber(model(7))
    with pytest.raises(StoreError, match="revision 3 is out of reach"):
        follower.update()
    assert (follower.revision, bits(follower.weights)) == (None, bits(model(7)))


def test_a_chain_that_fails_late_is_undone(place, either_way):
    states, follower = history(3), place.subscriber()
    publisher = published(place, states[:1])
    follower.update()
    publisher.publish(states[1])
    # The last patch is then sound, but made from other weights.
    publisher._writer._cells[max(publisher._writer._cells)]["scale"][()] = 5
    publisher.publish(states[2])
    with pytest.raises(StoreError, match="patch of revision 3"):
        follower.update()
    assert (follower.revision, bits(follower.weights)) == (1, bits(states[0]))


def test_an_interrupt_among_the_patches_undoes_them(place, monkeypatch):
    states, follower = history(2), place.subscriber()
    publisher = published(place, states[:1])
    follower.update()
    publisher.publish(states[1])
    apply, calls = gw.Patch.apply, []

    def interrupted(patch):
        calls.append(apply(patch))
        if len(calls) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(gw.Patch, "apply", interrupted)
    with pytest.raises(KeyboardInterrupt):
        follower.update()
    assert (follower.revision, bits(follower.weights)) == (1, bits(states[0]))
    assert (follower.update(), bits(follower.weights)) == (2, bits(states[1]))


@pytest.mark.parametrize("held", [True, False])
def test_after_a_fetch_the_update_needs_no_store(place, held, either_way):
    states, follower = history(3), place.subscriber(model(7))
    publisher = published(place, states[:1])
    if held:
        follower.update()
    before = bits(follower.weights)
    for number in 2, 3:
        publisher.publish(states[number - 1])
        thread = threading.Thread(target=follower.fetch)
        thread.start(), thread.join()
        assert (follower.fetch(), bits(follower.weights)) == (number, before)
    place.wipe()
    assert (follower.update(), bits(follower.weights)) == (3, bits(states[2]))
    assert follower.fetch() is None


def test_a_tensor_that_is_swapped_after_a_fetch_is_the_one_written(place):
    published(place, [model()])
    weights = blank(model())
    follower = place.subscriber(weights)
    follower.fetch()
    weights["experts"] = weights["experts"].copy()
    assert (follower.update(), bits(weights)) == (1, bits(model()))


def test_update_waits(place):
    follower, publisher = place.subscriber(), place.publisher()
    assert follower.update(timeout=0.02) is None
    timer = threading.Timer(0.05, publisher.publish, [model()])
    timer.start()
    assert follower.update(timeout=None) == 1
    timer.join()
    assert follower.update(timeout=0.02) == 1


def test_a_listing_that_is_out_of_date_does_not_turn_a_subscriber_back(place):
    states, follower = history(2), place.subscriber()
    published(place, states)
    follower.update()
    place.fs.rm(f"{place.root}/revisions/000000000002.gw")
    assert (follower.update(), bits(follower.weights)) == (2, bits(states[1]))


CHANGES = {
    "that the weights lack": lambda w: w | {"new": np.ones(3)},
    "that the revision lacks": lambda w: {k: v for k, v in w.items() if k != "scale"},
    r"has float32 \(30, 40\)": lambda w: w | {"fc.weight": w["fc.weight"].reshape(30, 40)},
    "has int32": lambda w: w | {"fc.weight": w["fc.weight"].view(np.int32)},
}


@pytest.mark.parametrize("words", CHANGES)
def test_other_tensors_are_refused_unless_the_subscriber_makes_its_own(place, words):
    publisher = published(place, [model()])
    fixed, free = place.subscriber(model(1)), place.subscriber()
    fixed.update(), free.update()
    changed = CHANGES[words](model(2))
    publisher.publish(changed)
    assert publisher.last.patch_size is None
    with pytest.raises(gw.MismatchError, match=words):
        fixed.update()
    assert (fixed.revision, bits(fixed.weights)) == (1, bits(model()))
    assert (free.update(), bits(free.weights)) == (2, bits(changed))


def with_head(weights, how):
    head = {"tied": weights["embedding"], "apart": weights["embedding"].copy()}
    return weights if how == "absent" else weights | {"a_head": head[how]}


@pytest.mark.parametrize(
    "sent, held",
    [("tied", how) for how in ("tied", "apart", "absent")]
    + [("apart", "tied"), ("absent", "tied")],
)
def test_ties_may_differ_between_the_two_sides(place, sent, held, either_way):
    publisher = place.publisher()
    follower = place.subscriber(with_head(model(7), held))
    for number, state in enumerate(history(5), 1):
        publisher.publish(with_head(state, sent))
        if number != 3:
            assert follower.update() == number
            assert bits(follower.weights) == bits(with_head(state, held))
            place.fs.rm(place.files("snapshot")) if number == 1 else None
    assert place.latest().tied == ({"embedding": "a_head"} if sent == "tied" else {})


def test_tied_weights_refuse_two_values(place, either_way):
    weights = with_head(model(), "apart")
    publisher = published(place, [weights])
    follower = place.subscriber(with_head(model(7), "tied"), recheck=False)
    follower.update()
    weights["a_head"][5, 5] = 9
    publisher.publish(train(weights, 1))
    with pytest.raises(gw.MismatchError, match="gets other values"):
        follower.update()
    assert bits(follower.weights) == bits(with_head(model(), "tied"))


def test_any_strides_and_byte_order_serve(place):
    def odd(weights):
        found = {name: np.array(t, order="F") for name, t in weights.items()}
        return found | {"fc.weight": np.repeat(weights["fc.weight"], 2, 1).astype(">f4")[:, ::2]}

    publisher, follower = place.publisher(), place.subscriber(odd(model(7)))
    for state in history(3):
        publisher.publish(odd(state))
        follower.update()
        assert bits(follower.weights) == bits(odd(state))


def test_a_late_joiner_needs_no_second_copy(place, monkeypatch):
    monkeypatch.setattr(layout, "_MIN_PART_BYTES", 1)
    weights = {"one": np.random.default_rng(0).standard_normal((4000, 2000), np.float32)}
    publisher, replica = published(place, [weights]), blank(weights)
    publisher.publish(train(weights, 1))
    tracemalloc.start()
    place.subscriber(replica, threads=1).update()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert bits(replica) == bits(weights)
    assert peak < weights["one"].nbytes / 4


def test_bad_arguments_are_named(place):
    frozen = np.zeros(3)
    frozen.flags.writeable = False
    overlapping = np.lib.stride_tricks.as_strided(np.zeros(1), (3,), (0,))
    for weights in [frozen], {"w": frozen}, {"w": [1.0]}, {"w": overlapping}:
        with pytest.raises(gw.InputError):
            place.subscriber(weights)
    for name, value in ("poll", 0), ("framework", "jax"), ("temp_dir", "absent"), ("threads", 0):
        with pytest.raises(gw.InputError, match=name):
            place.subscriber(**{name: value})
    with pytest.raises(gw.InputError, match="timeout"):
        place.subscriber().update(float("nan"))
    published(place, [model()])
    with pytest.raises(gw.LimitError, match="max_bytes"):
        place.subscriber(limits=gw.Limits(max_bytes=1000)).update()
