"""Describes what a program can use: names, signatures, members, codecs, commands and flags."""

import dataclasses
import importlib
import inspect
import io
import re

import numpy as np

import gradwire as gw

from .common import command_line

MODULES = "gradwire", "gradwire.torch", "gradwire.flower"
COMMANDS = "demo", "encode", "decode", "inspect", "verify", "compare", "codecs"
# The classes that a program calls. It is only ever handed the others.
CONSTRUCTED = "Accumulator CompressedStrategy Decoder DeviceEncoder DiLoCo Encoder Field Limits"
CONSTRUCTED += " Reader Sparse Writer"
_ENCODER = "encode prepare commit reset state_dict load_state_dict"
METHODS = {
    "Accumulator": "add sum mean reset",
    "Codec": "parse of omega",
    "Coder": "compress decompress",
    "CompressedStrategy": "configure_train aggregate_train configure_evaluate aggregate_evaluate",
    "Context": "rng",
    "Decoder": "feed close",
    "DeviceEncoder": _ENCODER,
    "DiLoCo": "step sync sparseloco zero_grad state_dict load_state_dict",
    "Encoder": _ENCODER,
    "GradwireError": "at",
    "HookState": "state_dict load_state_dict",
    "Limits": "exceeded",
    "Quantizer": "quantize omega",
    "Reader": "read at_end close",
    "Selector": "select omega kept",
    "Sparse": "to_dense",
    "Writer": "write close abandon",
}
ATTRIBUTES = {
    "Accumulator": "count weight",
    "BudgetError": "minimum tensor offset",
    "Codec": "transform selector quantizer index coder is_exact",
    "Decoder": "needed begun metadata done",
    "Encoder": "step residuals rules stats codec",
    "Field": "offset size name value",
    "LayerInfo": "kind segments entries index_encodings value_blocks coders rank index_bytes "
    "value_bytes",
    "LimitError": "refusal tensor offset",
    "LostBytes": "found start stop",
    "LostTensors": "numbers reason name",
    "MessageInfo": "version structure size base_digest tensors metadata raw_metadata",
    "PartialTensor": "values ranges",
    "Pending": "data finite",
    "Reader": "metadata structure",
    "Salvaged": "intact partial lost_tensors lost_bytes count all_tensors_intact structure "
    "metadata",
    "Sparse": "indices values shape dtype",
    "Stats": "last total",
    "TensorInfo": "name shape dtype sparse based transform layers size header_bytes index_bytes "
    "value_bytes",
    "Totals": "messages bytes_in bytes_out squared_input squared_error ratio error",
}


def instances():
    """One of each class in ATTRIBUTES, by name."""
    tensors = {"a": np.arange(600_000, dtype=np.float32), "b": np.ones(4), "c": np.ones(4)}
    data, encoder = gw.encode(tensors, "raw"), gw.Encoder("raw")
    info, damaged = gw.inspect(data), bytearray(data)
    damaged[len(data) // 2] ^= 1
    damaged[-info.tensors[2].size - info.tensors[1].size] ^= 1
    salvaged = gw.salvage(damaged)
    found = [gw.Accumulator(tensors), gw.Codec.parse("sign"), gw.Decoder(), gw.annotate(data)[0]]
    found += [encoder, encoder.prepare(tensors["b"]), encoder.stats, encoder.stats.last]
    found += [info, info.tensors[0], info.tensors[0].layers[0], gw.Reader(io.BytesIO(data))]
    found += [salvaged, *salvaged.partial.values(), *salvaged.lost_tensors, *salvaged.lost_bytes]
    found += [gw.Sparse([0], np.ones(1), (2,)), gw.Limits().exceeded("max_rank", 99)]
    try:
        gw.encode(tensors["b"], "budget(bytes=1)")
    except gw.BudgetError as error:
        found.append(error)
    return {type(one).__name__: one for one in found}


def find(path):
    module = max((one for one in MODULES if path.startswith(f"{one}.")), key=len)
    found = importlib.import_module(module)
    for name in path[len(module) + 1 :].split("."):
        found = getattr(found, name)
    return found


def parameters(function):
    """Each as its name, its kind, and the text of its default if it has one."""
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def flags(command):
    """Each flag in the help, with None if it takes no value, and otherwise its choices if any."""
    text = command_line(*command.split(), "--help")
    found = {}
    for line in re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE):
        spellings = [one.split() for one in line.split(", ")]
        value = "".join(spellings[-1][1:]) or None
        choices = value and (value[1:-1].split(",") if value.startswith("{") else [])
        found |= {spelling[0]: choices for spelling in spellings}
    return found


def errors():
    """One error of each class, with every documented attribute set."""
    for name in gw.__all__:
        if name.endswith("Error"):
            error = getattr(gw, name)(f"a {name}").at("fc.weight", 12)
            if isinstance(error, gw.DecodeError):
                error.refusal = "checksum"
            if isinstance(error, gw.BudgetError):
                error.minimum = 99
            yield name, error


def describe():
    found = {"catalog": [list(one[:3]) for one in gw.catalog()]}
    for module in MODULES:
        for name in importlib.import_module(module).__all__:
            path = f"{module}.{name}"
            thing, found[path] = find(path), {}
            if inspect.isfunction(thing) or name in CONSTRUCTED.split():
                found[path]["parameters"] = parameters(thing)
            if name.endswith("Error"):
                found[path]["bases"] = [base.__name__ for base in thing.__mro__[1:-1]]
            if name in ("Piece", "Traffic"):
                found[path]["fields"] = [field.name for field in dataclasses.fields(thing)]
            for method in METHODS.get(name, "").split():
                found[f"{path}.{method}"] = {"parameters": parameters(getattr(thing, method))}
    found["gradwire.flower.BUFFERS"]["items"] = list(find("gradwire.flower.BUFFERS"))
    return found | {"commands": {command: flags(command) for command in ("", *COMMANDS)}}
