import pytest
from sync_kit import Engine, bits, history, model

import gradwire as gw
from gradwire.sync import StoreError


@pytest.fixture
def engine():
    return Engine()


def test_whole_tensors_come_first_and_after_a_gap_and_changes_between(place, engine):
    publisher, receiver = (
        place.publisher(base=False, keep=1, snapshot_every=4),
        place.receiver(engine),
    )
    kinds = {2: {"tensor", "changes"}, 3: {"changes"}, 6: {"changes"}, 13: {"tensor"}}
    for number, state in enumerate(history(13), 1):
        state["head"] = state["embedding"]
        publisher.publish(state, {"step": number})
        if number in (*kinds, 4):
            engine.calls.clear()
            assert (receiver.update(), receiver.metadata) == (number, {"step": number})
            assert bits(engine.weights) == bits(state)
            assert set(engine.calls) == kinds.get(number, {"changes"})
    engine.weights.clear(), receiver.reset()
    assert (receiver.update(), bits(engine.weights)) == (13, bits(state))


@pytest.mark.parametrize("failing", ["snapshot", "patch"])
@pytest.mark.parametrize("wiped", [False, True])
def test_the_revision_moves_only_when_the_engine_has_taken_it(place, engine, failing, wiped):
    states, publisher, receiver = history(4), place.publisher(base=False), place.receiver(engine)
    publisher.publish(states[0])
    receiver.update()
    saved = {path: place.fs.cat_file(path) for path in place.files()}
    if failing == "snapshot":
        place.wipe()
    publisher.publish(states[1] if failing == "patch" else model(5))
    engine.fail_at = len(engine.calls) + 4
    with pytest.raises(RuntimeError, match="out of memory"):
        receiver.update()
    assert receiver.revision == 1
    if wiped:
        # The store goes back to revision 1, and on from there by another way.
        place.wipe()
        for path, data in saved.items():
            place.fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            place.fs.pipe_file(path, data)
        publisher = place.publisher(base=False)
    number = publisher.publish(states[0] if wiped else states[2])
    assert (receiver.update(), bits(engine.weights)) == (number, bits(states[0 if wiped else 2]))


@pytest.mark.parametrize("kind", ["snapshot", "patch"])
def test_nothing_is_handed_over_from_a_damaged_route(place, engine, kind):
    publisher = place.publisher(base=False)
    for state in history(3):
        publisher.publish(state)
    place.flip(place.files(kind)[-1])
    with pytest.raises(StoreError):
        place.receiver(engine).update()
    assert not engine.calls


def test_patches_that_need_a_base_are_refused_or_passed_over(place, engine):
    states, receiver = history(3), place.receiver(engine)
    publisher = place.publisher()
    publisher.publish(states[0]), publisher.publish(states[1])
    with pytest.raises(gw.MismatchError, match="base=False"):
        receiver.update()
    place.publisher(base=False).publish(states[2])
    assert (receiver.update(), bits(engine.weights)) == (3, bits(states[2]))


def test_a_tensor_is_limited(place, engine):
    place.publisher(base=False).publish(model())
    with pytest.raises(gw.LimitError):
        place.receiver(engine, limits=gw.Limits(max_bytes=30_000)).update()
    assert place.receiver(engine, limits=gw.Limits(max_bytes=40_000)).update() == 1
