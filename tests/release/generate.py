"""Writes `data/`. With commit affabb9 installed, run `python -m tests.release.generate`."""

import copy
import hashlib
import io
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import gradwire as gw

from . import encoders, federation, files, messages, surface, training
from .common import (
    DATA,
    TOPK,
    command_line,
    digest,
    python,
    run,
    write,
    write_json,
    write_packed,
)

RELEASE = "dcb4296da1008d958b4d06133a29987739cfcc1add3faadcef780f0e4078c54b"


def source_digest():
    root, hasher = Path(gw.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        hasher.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return hasher.hexdigest()


def write_messages():
    expected = {"series": []}
    for name, (_, _, options) in messages.CALLS.items():
        data = messages.encode(name)
        write(f"messages/{name}.gw", data)
        expected[name] = messages.describe(data, options.get("base"))
    series = io.BytesIO()
    for step in range(3):
        start = series.tell()
        with gw.Writer(series, TOPK, metadata={"step": step}, seed=1) as writer:
            for name, tensor in encoders.mixed(step).items():
                writer.write(name, tensor, "raw" if name == "narrow" else None)
        expected["series"].append([step, digest(gw.decode(series.getvalue()[start:]))])
    write("series.gw", series.getvalue())
    write_json("messages.json", expected)
    run(python("release.plug_ins", DATA / "plug-ins.gw", "write"))


def write_files(folder):
    np.save(folder / "one.npy", files.ARRAYS["fc.weight"])
    np.savez(folder / "arrays.npz", **files.ARRAYS)
    np.savez(folder / "moved.npz", **files.MOVED)
    safetensors.torch.save_file(files.torch_tensors(), folder / "model.safetensors", files.TEXT)
    torch.save(files.nested(), folder / "nested.pt")
    expected = {}
    for name, (source, options) in files.COMMANDS.items():
        command_line("encode", source, "-o", f"{name}.gw", *options, folder=folder)
        data = (folder / f"{name}.gw").read_bytes()
        write(f"files/{name}.gw", data)
        expected[name] = digest(gw.decode(data, base=files.ARRAYS if "--base" in options else None))
    write_json("files.json", expected)


def write_encoders():
    saved = {}
    for name, (inputs, codec, options) in (encoders.REPEATABLE | encoders.WARM).items():
        encoder = gw.Encoder(codec, seed=2**63 + 5, **options)
        for step in range(encoders.SAVED_AT):
            encoder.encode(inputs(step))
        saved[name] = {"state": encoder.state_dict(), "summary": encoders.summary(encoder)}
        if name in encoders.WARM:
            assert saved[name]["state"]["warm"]
            encoder.codec = TOPK
        saved[name]["after"] = encoders.carry_on(encoder, inputs)
    write_packed("encoders.msgpack.xz", saved)


def write_training(folder):
    training.launch("save", folder)
    encoder = training.device_encoder()
    training.device_steps(encoder, range(training.SAVED_AT))
    saved = {"state": encoder.state_dict(), "summary": training.device_steps(encoder, ())}
    saved["after"] = training.device_steps(encoder, range(training.SAVED_AT, training.STEPS))
    write("torch/device-encoder.pt.xz", training.to_bytes(saved))


def flower_run(codec):
    strategy, context = federation.new_strategy(codec), federation.new_context()
    model, saved = federation.to_record(federation.MODEL), {"rounds": []}
    for number in range(1, federation.ROUNDS + 1):
        if number == federation.SAVED_AT + 1:
            saved["context"] = federation.to_plain(context.state)
            unchanged = federation.instruct(copy.deepcopy(strategy), number, model)
            saved["under budget"] = federation.to_plain(unchanged.content)
            strategy.codec = TOPK
        message = federation.instruct(strategy, number, model)
        one = {"message": federation.to_plain(message.content)}
        one["reply"], one["seen"] = federation.answer(one["message"], context)
        model = federation.aggregate(strategy, number, message, one["reply"])
        saved["rounds"].append(one | {"model": digest(federation.to_tensors(model))})
    return saved


def main():
    if source_digest() != RELEASE:
        sys.exit(f"{Path(gw.__file__).parent} is not commit affabb9, the release that data/ pins")
    write_messages()
    write_encoders()
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        write_training(folder)
    write_packed("flower.msgpack.xz", {n: flower_run(one) for n, one in federation.RUNS.items()})
    write_packed("errors.msgpack.xz", {name: pickle.dumps(one) for name, one in surface.errors()})
    write_json("surface.json", surface.describe())


if __name__ == "__main__":
    main()
