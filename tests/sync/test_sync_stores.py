"""What must hold on every kind of store. tests/integrations runs these on S3 too."""

import copy
import threading
import uuid

import pytest
from sync_kit import Engine, Place, bits, blank, history, model, train

import gradwire as gw
from gradwire.sync import ConflictError, StoreError


@pytest.fixture(params=["folder", "memory", "chained"])
def place(request, tmp_path):
    if request.param == "folder":
        return Place(str(tmp_path / "store"))
    if request.param == "chained":
        # A store that has folders, through fsspec.
        return Place("dir://run", fo=str(tmp_path), target_protocol="file")
    found = Place(f"memory://{uuid.uuid4().hex}")
    request.addfinalizer(lambda: found.files() and found.wipe())
    return found


@pytest.mark.parametrize("base", [True, False])
def test_a_subscriber_follows_by_patches(place, base):
    weights, replica = model(), blank(model())
    arrays = dict(replica)
    publisher, subscriber = place.publisher(base=base), place.subscriber(replica)
    assert (subscriber.update(), subscriber.metadata, place.latest()) == (None, None, None)
    for step in range(1, 5):
        assert publisher.publish(weights, {"step": step}) == step
        expected = bits(weights)
        train(weights, step)
        place.read.clear()
        assert subscriber.update() == subscriber.update() == step
        assert (bits(arrays), subscriber.metadata) == (expected, {"step": step})
        assert (sum(place.read) < 8000) == (step > 1)
    assert place.revisions_with("snapshot") == [1]


def test_the_store_is_bounded_and_everyone_catches_up(place):
    states = history(12)
    publisher = place.publisher(keep=2, snapshot_every=3)
    replicas = {every: place.subscriber(blank(states[0])) for every in (1, 2, 11)}
    for number, state in enumerate(states, 1):
        publisher.publish(state)
        for every, subscriber in replicas.items():
            if (number - 1) % every == 0:
                assert subscriber.update() == number
                assert bits(subscriber.weights) == bits(state)
    assert place.revisions_with("snapshot") == [7, 10]
    assert place.revisions_with("patch") == [7, 8, 9, 10, 11, 12]
    assert len(place.fs.ls(f"{place.root}/revisions")) == 3


def test_a_restarted_publisher_carries_on_the_chain(place):
    states, subscriber = history(4), place.subscriber()
    for number, state in enumerate(states, 1):
        assert place.publisher().publish(state) == subscriber.update() == number
        assert bits(subscriber.weights) == bits(state)
    assert (place.revisions_with("snapshot"), place.revisions_with("patch")) == ([1], [2, 3, 4])


def test_two_publishers_are_detected(place):
    states = history(4)
    first, second = place.publisher(), place.publisher()
    first.publish(states[0])
    with pytest.raises(ConflictError, match="another publisher has written revision 1"):
        second.publish(states[1])
    assert place.publisher().publish(states[2]) == 2
    for _ in range(2):
        with pytest.raises(ConflictError):
            first.publish(states[3])
    subscriber = place.subscriber()
    assert (subscriber.update(), bits(subscriber.weights)) == (2, bits(states[2]))


def test_of_two_that_pass_every_look_the_store_refuses_one(place, monkeypatch):
    states, first, second = history(2), place.publisher(), place.publisher()
    write = second._store.write

    def overtaken(path, data, **options):
        if path.startswith("revisions"):
            first.publish(states[0])
        write(path, data, **options)

    monkeypatch.setattr(second._store, "write", overtaken)
    with pytest.raises(ConflictError):
        second.publish(states[1])
    subscriber = place.subscriber()
    assert (subscriber.update(), bits(subscriber.weights)) == (1, bits(states[0]))


def test_what_a_failed_publisher_left_is_no_revision_and_is_removed(place, monkeypatch):
    states, publisher, subscriber = history(3), place.publisher(), place.subscriber()
    publisher.publish(states[0])
    monkeypatch.setattr(publisher._log, "commit", lambda manifest: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        publisher.publish(states[1], snapshot=True)
    assert (subscriber.update(), place.revisions_with("snapshot")) == (1, [1, 2])
    assert place.publisher().publish(states[2]) == subscriber.update() == 2
    assert bits(subscriber.weights) == bits(states[2])
    assert place.revisions_with("snapshot") == [1]
    assert len({path.rpartition("/")[0] for path in place.files("patch")}) == 1


def test_a_subscriber_whose_files_are_pruned_plans_again(place):
    states, publisher = history(4), place.publisher(keep=1)
    publisher.publish(states[0])
    later = states[1:]

    def overtake(size):
        # The manifest has just been read.
        while later:
            publisher.publish(later.pop(0), snapshot=True)

    subscriber = place.subscriber(blank(states[0]), progress=overtake)
    assert (subscriber.update(), bits(subscriber.weights)) == (4, bits(states[3]))


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_wiped_store_is_not_taken_for_the_old_one(place, count):
    subscriber, publisher = place.subscriber(blank(model())), place.publisher(base=False)
    engine = Engine()
    receiver = place.receiver(engine)
    for state in history(2):
        publisher.publish(state)
    assert subscriber.update() == receiver.update() == 2
    place.wipe()
    assert subscriber.update() == 2
    publisher = place.publisher(base=False)
    for state in history(count, seed=1):
        publisher.publish(state)
    assert subscriber.update() == receiver.update() == count
    assert bits(subscriber.weights) == bits(engine.weights) == bits(state)


def test_a_damaged_patch_is_refused_until_a_snapshot_comes(place):
    states, publisher, subscriber = history(4), place.publisher(), place.subscriber()
    publisher.publish(states[0])
    subscriber.update()
    publisher.publish(states[1]), publisher.publish(states[2])
    place.flip(place.files("patch", 3)[-1])
    with pytest.raises(StoreError, match="the patch of revision 3 cannot be used"):
        subscriber.update()
    assert (subscriber.revision, bits(subscriber.weights)) == (1, bits(states[0]))
    with pytest.warns(gw.GradwireWarning, match="starting again from a snapshot"):
        place.publisher().publish(states[3])
    assert (subscriber.update(), bits(subscriber.weights)) == (4, bits(states[3]))


def test_a_subscriber_keeps_up_with_a_running_publisher(place):
    states = history(12)
    publisher = place.publisher(keep=1, snapshot_every=2)
    thread = threading.Thread(target=lambda: [publisher.publish(state) for state in states])
    subscriber = place.subscriber(blank(states[0]))
    thread.start()
    while subscriber.revision != len(states):
        before = subscriber.revision
        assert subscriber.update(timeout=30) != before
        assert bits(subscriber.weights) == bits(states[subscriber.revision - 1])
    thread.join()


def test_files_go_with_a_revision_and_are_written_once(place):
    weights, publisher = model(), place.publisher(keep=1, snapshot_every=3)
    for step, text in enumerate([b"a", b"a", b"b", b"b", b"b"]):
        files = {"config.json": text, "../odd": b""}
        publisher.publish(train(weights, step), files=copy.copy(files))
        assert place.latest().read_files() == files
        assert place.revisions_with("files") == [[1], [1], [1, 3], [4], [4]][step]
    place.flip(*place.files("files"))
    with pytest.raises(StoreError, match="damaged"):
        place.latest().read_files()
    publisher.publish(weights)
    assert place.latest().read_files() == {}
