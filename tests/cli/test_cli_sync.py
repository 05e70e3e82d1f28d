"""`publish` and `pull`."""

import json
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from sync_kit import Place, history, model

from gradwire.cli.commands import pull
from gradwire.cli.formats import model_folder
from gradwire.sync import Publisher, latest

INDEX = "model.safetensors.index.json"


def save(folder, tensors, shards=1, stem="model", **companions):
    Path(folder).mkdir(exist_ok=True)
    names, places = list(tensors), {}
    for n in range(shards):
        file = f"{stem}-{n + 1:05}-of-{shards:05}" if shards > 1 else stem
        places |= dict.fromkeys(names[n::shards], f"{file}.safetensors")
        part = {name: tensors[name] for name in names[n::shards]}
        safetensors.numpy.save_file(part, f"{folder}/{file}.safetensors", {"format": "pt"})
    if shards > 1:
        Path(folder, f"{stem}.safetensors.index.json").write_text(
            json.dumps({"weight_map": places})
        )
    for name, text in companions.items():
        Path(folder, f"{name}.json").write_text(text)


def held(path):
    """The bytes of each tensor, as the safetensors package reads them."""
    files = Path(path).glob("*.safetensors") if Path(path).is_dir() else [Path(path)]
    pairs = [pair for file in files for pair in safetensors.deserialize(file.read_bytes())]
    assert len(dict(pairs)) == len(pairs)
    return {name: (tuple(tensor["shape"]), bytes(tensor["data"])) for name, tensor in pairs}


def stored(tensors):
    return {name: (tensor.shape, tensor.tobytes()) for name, tensor in tensors.items()}


def test_a_file_follows_by_patches(cli):
    for number, state in enumerate(history(3), 1):
        safetensors.numpy.save_file(state, "in", {"step": str(number), "long": "x" * 70_000})
        sent = cli("publish", "in", "store", "--metadata", f"step={number}=")
        assert (sent.out, "a snapshot" in sent.err) == (f"{number}\n", number == 1)
        assert latest("store").metadata == {"step": f"{number}="}
        assert cli("pull", "store", "out.safetensors").out == f"{number}\n"
        assert held("out.safetensors") == stored(state)
        assert safetensors.safe_open("out.safetensors", "np").metadata()["step"] == str(number)
        os.chmod("out.safetensors", 0o640) if number == 1 else None
    before = os.stat("out.safetensors")
    assert "up to date" in cli("pull", "store", "out.safetensors").err
    assert (os.stat("out.safetensors").st_ino, before.st_mode & 0o777) == (before.st_ino, 0o640)
    assert sorted(os.listdir()) == ["in", "out.safetensors", "store"]


def test_folders_follow_wherever_their_shards_are_cut(cli):
    states = history(3)
    save("mine", states[0], shards=2, notes="kept")
    names = set(os.listdir("mine"))
    for step, state in enumerate(states):
        save(f"in{step}", state, shards=(3, 1, 4)[step], config=str(step), trainer_state="private")
        cli("publish", f"in{step}", "store")
        for folder in "fresh", "mine":
            cli("pull", "store", folder)
            assert (held(folder), Path(folder, "config.json").read_text()) == (
                stored(state),
                str(step),
            )
    assert Place("store").revisions_with("snapshot") == [1]
    assert sorted(os.listdir("fresh")) == ["config.json", "model.safetensors"]
    assert set(os.listdir("mine")) == names | {"config.json"}


def test_an_adapter_keeps_its_name(cli):
    save("in", model(), stem="adapter_model", adapter_config="{}")
    cli("publish", "in", "store"), cli("pull", "store", "out")
    assert sorted(os.listdir("out")) == ["adapter_config.json", "adapter_model.safetensors"]


def test_only_known_names_are_taken_from_a_store(cli):
    names = "../escaped", str(cli.folder / "absolute"), "modeling.py", "model.safetensors", INDEX
    files = dict.fromkeys([*names, "config.json"], b"{}")
    files["gradwire.json"] = json.dumps({"stem": "../escaped", "metadata": {"a": 1}}).encode()
    Publisher("store").publish({"../\x1b[31m": np.ones(2)}, files=files)
    cli("pull", "store", "out")
    assert sorted(os.listdir()) == ["out", "store"]
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors"]
    save("other", model())
    assert "\x1b" not in cli.run("pull", "store", "other").err


def test_tied_names_are_all_written_unless_the_output_leaves_some_out(cli):
    weights = model()
    save("mine", model(1))
    Publisher("store").publish(weights | {"a_head": weights["embedding"]})
    cli("pull", "store", "mine"), cli("pull", "store", "fresh")
    assert held("mine") == stored(weights)
    assert held("fresh") == stored(weights | {"a_head": weights["embedding"]})


def test_links_into_a_cache_are_read_and_replaced_but_never_written(cli):
    save("blobs", model(), shards=2, config="0")
    Path("linked").mkdir()
    for name in os.listdir("blobs"):
        Path("linked", name).symlink_to(f"../blobs/{name}")
    cli("publish", "linked", "store")
    Publisher("store").publish(model(1), files={"config.json": b"1"})
    cli("pull", "store", "linked")
    assert (held("linked"), held("blobs")) == (stored(model(1)), stored(model()))
    assert Path("blobs/config.json").read_text() == "0"


@pytest.mark.parametrize("output", ["out", "out/model-00001-of-00002.safetensors"])
@pytest.mark.parametrize("fault", ["another model", "cut"])
def test_other_contents_are_replaced_only_by_force(cli, output, fault):
    Publisher("store").publish(model())
    save("out", model(1) | {"extra": np.ones(1)}, shards=2)
    if fault == "cut":
        os.truncate("out/model-00001-of-00002.safetensors", 2000)
    cli.refuses(1 if fault == "cut" else 2, "pass --force", "pull", "store", output)
    cli("pull", "store", output, "--force")
    assert held(output) == stored(model())
    assert Path("out", INDEX).exists() == (output != "out")


def test_a_damaged_store_leaves_the_output_as_it_was(cli):
    states, place = history(2), Place("store")
    Publisher("store").publish(states[0])
    cli("pull", "store", "out")
    Publisher("store").publish(states[1], files={"config.json": b"new"})
    place.flip(*place.files("patch"))
    for output in "out", "new", "new.safetensors":
        cli.refuses(1, "the patch of revision 2", "pull", "store", output)
    assert sorted(os.listdir()) == ["out", "store"]


@pytest.mark.parametrize("reshaped", [False, True])
def test_a_revision_that_comes_during_a_pull_is_taken_whole(cli, monkeypatch, reshaped):
    newer = model(1) | ({"extra": np.ones(1)} if reshaped else {})
    described = json.dumps({"metadata": {"step": "2"}}).encode()
    Publisher("store").publish(model())
    stage = pull._Pull._stage

    def overtaken(*arguments):
        if latest("store").number == 1:
            Publisher("store").publish(
                newer, files={"config.json": b"2", "gradwire.json": described}
            )
        return stage(*arguments)

    monkeypatch.setattr(pull._Pull, "_stage", overtaken)
    assert cli("pull", "store", "out").out == "2\n"
    assert (held("out"), Path("out/config.json").read_text()) == (stored(newer), "2")
    assert safetensors.safe_open("out/model.safetensors", "np").metadata() == {"step": "2"}


def test_a_pull_that_stops_at_any_rename_or_removal_can_be_run_again(cli, monkeypatch):
    monkeypatch.setattr(model_folder, "_SHARD_BYTES", 30_000)
    states, publisher, left = history(30), Publisher("store"), [0]

    def stopping(call):
        def counted(*arguments, **options):
            left[0] -= 1
            if left[0] == 0:
                raise KeyboardInterrupt
            return call(*arguments, **options)

        return counted

    for name in "rename", "replace", "unlink":
        monkeypatch.setattr(os, name, stopping(getattr(os, name)))
    publisher.publish(states[0], files={"config.json": b"0"})
    cli("pull", "store", "out")
    incomplete = 0
    for step in range(1, len(states)):
        publisher.publish(states[step], files={"config.json": b"%d" % step})
        left[0] = step
        code, left[0] = cli.run("pull", "store", "out").code, 0
        assert any(held("out").items() <= stored(states[n]).items() for n in (step - 1, step))
        if Path("out", INDEX).exists():
            assert held("out") == stored(states[int(Path("out/config.json").read_text())])
        else:
            incomplete += 1
        cli("pull", "store", "out")
        assert held("out") == stored(states[step])
        assert not list(Path("out").glob(".*"))
    assert incomplete and code == 0


def test_pull_waits_for_something_new(cli, monkeypatch):
    monkeypatch.setattr(pull, "_POLL_SECONDS", 0.01)
    for number in 1, 2:
        timer = threading.Timer(0.1, Publisher("store").publish, [model(number)])
        timer.start()
        assert cli("pull", "store", "out", "--wait", "inf").out == f"{number}\n"
        timer.join()
    assert "up to date" in cli("pull", "store", "out", "--wait", "0.03").err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_may_have_been_saved_on_windows(cli, encoding):
    save("in", model(), shards=2)
    index = Path("in", INDEX)
    index.write_text(json.dumps(json.loads(index.read_text()), indent=2), encoding, newline="\r\n")
    cli("publish", "in", "store")
    assert latest("store").matches(model())


def test_a_file_with_no_padding_may_come_through_a_pipe_and_be_patched(cli):
    def unaligned(values):
        entry = {"dtype": "F32", "shape": [len(values)], "data_offsets": [0, values.nbytes]}
        text = json.dumps({"w": entry}).encode()
        text += b" " * ((1 - len(text)) % 8)
        return len(text).to_bytes(8, "little") + text + values.tobytes()

    values = np.arange(5000, dtype=np.float32)
    Path("out.safetensors").write_bytes(unaligned(values))
    for step in range(2):
        values[7] += step
        cli("publish", "-", "store", stdin=unaligned(values))
        assert ("up to date" in cli("pull", "store", "out.safetensors").err) == (step == 0)
        assert held("out.safetensors") == stored({"w": values})


def test_text_that_no_file_can_hold_is_refused(cli):
    described = json.dumps({"metadata": {"a": "\ud800"}}).encode()
    Publisher("store").publish(model(), files={"gradwire.json": described})
    cli.refuses(1, "not valid Unicode", "pull", "store", "out")


SHARD = "in/model-00002-of-00002.safetensors"


def with_index(places):
    return lambda: Path("in", INDEX).write_text(json.dumps({"weight_map": places}))


FAULTS = {
    "No such file": (2, lambda: os.unlink(SHARD)),
    "follow it": (1, lambda: os.truncate(SHARD, os.path.getsize(SHARD) - 1)),
    "git lfs pull": (2, lambda: Path(SHARD).write_text("version https://git-lfs.github.com/spec")),
    "not valid JSON": (1, lambda: Path("in", INDEX).write_text("{")),
    "no weight_map": (1, with_index([])),
    "beside it": (1, with_index({"w": "../other.safetensors"})),
    "which lacks it": (1, with_index({"w": SHARD[3:]})),
    "is in both": (1, lambda: safetensors.numpy.save_file(model(), SHARD)),
    "out of date": (2, lambda: save("in", model())),
    "has no model.safetensors": (2, lambda: os.unlink(f"in/{INDEX}")),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_faulty_folder_is_not_published(cli, words):
    save("in", model(), shards=2)
    code, damage = FAULTS[words]
    damage()
    cli.refuses(code, words, "publish", "in", "store")


def test_mistakes_are_named(cli, tensors):
    save("in", model())
    cli.refuses(2, "not a safetensors file", "publish", "model.npz", "store")
    cli.refuses(2, "above 0", "publish", "in", "store", "--keep", "0")
    cli.refuses(2, "fsspec cannot open", "publish", "in", "nosuch://store")
    cli.refuses(2, "Not a directory", "publish", "in", "model.npz")
    cli.refuses(2, "no revision", "pull", "store", "out")
    cli("publish", "in", "store")
    cli.refuses(2, ".safetensors file or a folder", "pull", "store", "out.pt")
    cli.refuses(2, "not a pipe", "pull", "store", "-")
    cli.refuses(2, "no such folder", "pull", "store", "a/b")
    cli.refuses(2, "seconds", "pull", "store", "out", "--wait", "nan")
    cli.refuses(2, "KEY=VALUE", "pull", "store", "out", "--storage-option", "anon")
