"""Kills a publisher, or `gradwire pull`, at random moments, and checks all that is left.

    python kills.py publisher|pull KILLS FOLDER

It is a program of its own, so that each victim is a fork of a warm process with no other thread.
"""

import io
import json
import os
import random
import signal
import sys
import time
import traceback
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path

import safetensors
from sync_kit import Engine, Place, bits, blank, history

from gradwire.cli import main
from gradwire.cli.formats import model_folder
from gradwire.sync import layout

STATES = history(30)
layout._MIN_PART_BYTES = 16_000
model_folder._SHARD_BYTES = 30_000
rng = random.Random(0)


def killed(seconds, work, *arguments):
    """Whether the kill came before the work was done."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writer, b"!")
            work(*arguments)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    os.read(reader, 1)
    time.sleep(seconds)
    os.kill(child, signal.SIGKILL)
    os.close(reader), os.close(writer)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def duration(work, *arguments):
    start = time.monotonic()
    work(*arguments)
    return time.monotonic() - start


def publish(place, steps, base):
    publisher = place.publisher(keep=1, snapshot_every=4, base=base)
    for step in steps:
        state = step % len(STATES)
        publisher.publish(STATES[state], {"state": state}, files={"config.json": b"%d" % state})


def kill_publishers(kills, folder):
    unfinished = 0
    for base in True, False:
        place, engine = Place(f"{folder}/{base}"), Engine()
        publish(place, [0], base)
        span = duration(publish, place, range(1, 5), base)
        followers = [place.subscriber(blank(STATES[0]), threads=1) for _ in range(3)]
        receiver = place.receiver(engine, threads=1)
        for kill in range((kills + base) // 2):
            steps = count(rng.randrange(len(STATES)))
            assert killed(rng.uniform(0, span), publish, place, steps, base)
            newest = place.latest()
            expected = bits(STATES[newest.metadata["state"]])
            unfinished += max(os.listdir(f"{place.root}/data"))[:12] > newest.id[:12]
            due = [
                one for one, every in zip(followers, (1, 2, 7), strict=True) if kill % every == 0
            ]
            for subscriber in *due, place.subscriber(threads=1):
                assert (subscriber.update(), bits(subscriber.weights)) == (newest.number, expected)
            if not base:
                assert (receiver.update(), bits(engine.weights)) == (newest.number, expected)
        publish(place, [0], base)
        for subscriber in followers:
            subscriber.update()
            assert bits(subscriber.weights) == bits(STATES[0])
        assert len(os.listdir(f"{place.root}/data")) <= 4
        assert not place.files(".tmp")
    return f"{kills} kills, {unfinished} of which left an unfinished revision"


def stored(tensors):
    return {name: tensor.tobytes() for name, tensor in tensors.items()}


def state_in(output):
    """Which state a loader would get, or None if it would find the output incomplete."""
    files = sorted(output.glob("*.safetensors")) if output.is_dir() else [output]
    found = {
        name: bytes(tensor["data"])
        for path in filter(Path.exists, files)
        for name, tensor in safetensors.deserialize(path.read_bytes())
    }
    # Even an incomplete set of files is all of one state.
    states = [n for n, state in enumerate(STATES) if found.items() <= stored(state).items()]
    assert states
    index = output / "model.safetensors.index.json"
    if not (index.exists() if output.is_dir() else found):
        return None
    assert found.keys() == STATES[0].keys()
    if output.is_dir():
        assert json.loads(index.read_text())["weight_map"].keys() == found.keys()
        assert int((output / "config.json").read_text()) == states[0]
    return states[0]


def kill_pulls(kills, folder):
    place, outputs = Place(f"{folder}/store"), [Path(folder, "out"), Path(folder, "o.safetensors")]

    def pull(output):
        with redirect_stdout(io.StringIO()):
            assert main(["pull", place.url, str(output), "-q", "--threads", "1"]) == 0

    spans = {}
    for step in 0, 1:
        publish(place, [step], True)
        spans = {output: duration(pull, output) for output in outputs}
    landed = incomplete = 0
    while landed < kills:
        step, output = step + 1, rng.choice(outputs)
        publish(place, [step], True)
        # A fork is slower at first, while it copies pages.
        landed += killed(rng.uniform(0, 2 * spans[output]), pull, output)
        incomplete += state_in(output) is None
        if rng.random() < 0.5:
            pull(output)
            assert state_in(output) == step % len(STATES)
    for output in outputs:
        pull(output)
        assert state_in(output) == step % len(STATES)
    assert not list(Path(folder).rglob(".gradwire*"))
    return f"{landed} kills, {incomplete} of which left a folder that no loader would take"


if __name__ == "__main__":
    victim, kills, folder = sys.argv[1:]
    print({"publisher": kill_publishers, "pull": kill_pulls}[victim](int(kills), folder))
