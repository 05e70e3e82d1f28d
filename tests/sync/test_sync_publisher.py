import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sync_kit import bits, history, model, train

import gradwire as gw
from gradwire.sync import ConflictError, Publisher, Subscriber


def newest(place):
    subscriber = place.subscriber()
    return subscriber.update(), bits(subscriber.weights)


@pytest.mark.parametrize("copy", ["device", "host", "store"])
def test_the_weights_may_change_as_soon_as_publish_returns(place, copy):
    weights, publisher = model(), place.publisher(copy=copy)
    weights["head"] = weights["embedding"]
    for number in 1, 2, 3:
        publisher.publish(weights)
        expected = bits(weights)
        train(weights, number)
        assert newest(place) == (number, expected)
    assert place.revisions_with("snapshot") == [1]
    kept = sum(cell.nbytes for part in publisher._writer._cells.values() for cell in part.values())
    assert kept == (0 if copy == "store" else sum(tensor.nbytes for tensor in model().values()))


def test_every_dtype_and_odd_shapes_travel(place):
    names = ["float8_e8m0fnu", "float4_e2m1fn_x2", "bits16", "complex128", "uint64", "int4"]
    rng = np.random.default_rng(0)
    weights = {n: np.frombuffer(bytearray(rng.bytes(48_000)), gw.numpy_dtype(n)) for n in names}
    weights |= {"": np.ones(3, bool), "../é\n": np.full((1, 1, 3, 9000), np.nan), "e": np.ones(0)}
    publisher, subscriber = place.publisher(), place.subscriber()
    for step in range(3):
        publisher.publish(train(weights, step))
        subscriber.update()
        assert bits(subscriber.weights) == bits(weights)
    assert (publisher.publish({}), publisher.publish({}), newest(place)) == (4, 5, (5, {}))


def test_the_order_of_names_does_not_matter(place):
    place.publisher().publish(model())
    place.publisher().publish(dict(reversed(model().items())))
    assert place.revisions_with("snapshot") == [1]


@pytest.mark.parametrize("failing", ["patch-00002", "revisions"])
@pytest.mark.parametrize("written", [False, True])
def test_a_publisher_goes_on_after_a_failed_write(place, monkeypatch, failing, written):
    states, publisher = history(3), place.publisher()
    publisher.publish(states[0])
    write = publisher._store.write

    def fail(path, data, **options):
        if written or failing not in path:
            write(path, data, **options)
        if failing in path:
            raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(publisher._store, "write", fail)
        publisher.publish(states[1])
    count = 2 if written and failing == "revisions" else 1
    assert newest(place) == (count, bits(states[count - 1]))
    assert publisher.publish(states[2]) == count + 1
    assert newest(place) == (count + 1, bits(states[2]))
    assert place.revisions_with("snapshot") == [1]


def test_a_write_that_is_reported_as_failed_counts_only_if_it_arrived(place, monkeypatch):
    publisher = place.publisher()
    write, arrives = publisher._store.write, [True, False]

    def time_out(path, data, exclusive=False):
        if not exclusive or arrives.pop():
            write(path, data)
        if exclusive:
            raise TimeoutError

    monkeypatch.setattr(publisher._store, "write", time_out)
    with pytest.raises(TimeoutError):
        publisher.publish(model(0))
    assert publisher.publish(model(1)) == 1
    assert newest(place) == (1, bits(model(1)))


def test_two_publishers_are_detected_where_a_name_can_be_overwritten(place, monkeypatch):
    states, subscriber = history(5), place.subscriber()
    first = place.publisher()
    first.publish(states[0])
    second = place.publisher()
    write = second._store.write

    def overwrite(path, data, exclusive=False):
        if exclusive:
            first.publish(states[1])
            assert subscriber.update() == 2
        write(path, data)

    with monkeypatch.context() as patched:
        patched.setattr(second._store, "write", overwrite)
        assert second.publish(states[2]) == 2
    with pytest.raises(ConflictError):
        first.publish(states[3])
    second.publish(states[4])
    assert (subscriber.update(), bits(subscriber.weights)) == (3, bits(states[4]))


@pytest.mark.parametrize("lost", ["everything", "data", "a part", "manifest"])
def test_a_running_publisher_mends_a_store(place, lost):
    states, publisher = history(3), place.publisher()
    publisher.publish(states[0]), publisher.publish(states[1])
    if lost == "manifest":
        place.flip(f"{place.root}/revisions/000000000002.gw")
    elif lost == "a part":
        place.fs.rm(place.files("snapshot")[-1])
    else:
        place.fs.rm(place.root + "/data" * (lost == "data"), recursive=True)
    assert publisher.publish(states[2]) == 3
    assert newest(place) == (3, bits(states[2]))


def test_only_its_own_kinds_of_file_are_removed(place):
    root = Path(place.url)
    others = [root / "notes", root / "data/train.csv", root / "revisions/1.gw"]
    temporary = root / "revisions/.gradwire-0123456789abcdef.tmp"
    for path in *others, temporary:
        path.parent.mkdir(exist_ok=True)
        path.write_text("x")
    publisher = place.publisher(keep=1, snapshot_every=1)
    assert [publisher.publish(state) for state in history(5)] == [1, 2, 3, 4, 5]
    assert all(path.exists() for path in others) and not temporary.exists()


def test_bad_arguments_write_nothing(place):
    for option in {"keep": 0}, {"snapshot_every": 1.5}, {"copy": "gpu"}, {"base": model()}:
        with pytest.raises(gw.InputError, match=next(iter(option))):
            place.publisher(**option)
    for url, options in ("", None), (3, None), ("nosuch://a", None), (place.url, {"anon": True}):
        with pytest.raises(gw.InputError):
            Publisher(url, storage_options=options)
    publisher = place.publisher()
    for tensors in [np.ones(2)], {1: np.ones(2)}, {"w": "text"}, {"w": np.array(["a"])}:
        with pytest.raises(gw.InputError):
            publisher.publish(tensors)
    for option in {"metadata": {"a": object()}}, {"files": {"a": "text"}}:
        with pytest.raises(gw.InputError):
            publisher.publish(model(), **option)
    assert not Path(place.url).exists()


def test_a_folder_may_be_a_path_or_a_file_url(tmp_path):
    Publisher(tmp_path / "a::b").publish(model())
    assert Subscriber(f"file://{tmp_path}/a::b").update() == 1


def test_a_folder_needs_neither_fsspec_nor_torch(tmp_path):
    program = (
        "import sys; sys.modules['fsspec'] = sys.modules['torch'] = None\n"
        "import numpy; from gradwire.sync import *\n"
        "Publisher('run').publish({'w': numpy.ones(3)}); print(Subscriber('run').update())\n"
        "Publisher('memory://run')"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert done.stdout == b"1\n"
    assert b"extra `sync`" in done.stderr
