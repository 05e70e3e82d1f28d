"""A program written for the release finds all that it used. Later versions may only add."""

import builtins
import inspect
import pickle

import pytest

import gradwire as gw

from . import surface
from .common import read_json, read_packed

SURFACE = read_json("surface.json")
PICKLES = read_packed("errors.msgpack.xz")
POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"


def assert_takes_the_same_calls(found, released):
    now = {name: (kind, default) for name, kind, default in found}
    kinds = {kind for kind, _ in now.values()}
    order = [name for name, kind, _ in released if kind in POSITIONAL]
    assert [name for name, kind, _ in found if kind in POSITIONAL][: len(order)] == order
    for name, kind, default in released:
        if kind == "VAR_KEYWORD":
            # Options that were passed on may now be spelled out.
            assert {kind, "KEYWORD_ONLY"} & kinds
        else:
            assert name in now
            assert now[name][0] in (kind, "POSITIONAL_OR_KEYWORD"), name
            assert default in (None, now[name][1]), name
    passed_on = any(kind == "VAR_KEYWORD" for _, kind, _ in released)
    for name in now.keys() - {name for name, _, _ in released}:
        kind, default = now[name]
        required = default is None and not kind.startswith("VAR")
        assert not required or (passed_on and name == "sync_every"), name


@pytest.mark.parametrize("path", [path for path in SURFACE if path.startswith("gradwire.")])
def test_a_public_name(path):
    if path.startswith("gradwire.torch."):
        pytest.importorskip("torch")
    if path.startswith("gradwire.flower."):
        pytest.importorskip("flwr")
    thing, released = surface.find(path), SURFACE[path]
    if "parameters" in released:
        assert_takes_the_same_calls(surface.parameters(thing), released["parameters"])
    for base in released.get("bases", ()):
        assert issubclass(thing, getattr(builtins, base, None) or getattr(gw, base))
    if "fields" in released:
        assert set(released["fields"]) <= set(inspect.signature(thing).parameters)
    if "items" in released:
        assert set(released["items"]) <= set(thing)


def test_documented_attributes():
    instances = surface.instances()
    for name, attributes in surface.ATTRIBUTES.items():
        assert isinstance(instances[name], getattr(gw, name))
        assert [one for one in attributes.split() if not hasattr(instances[name], one)] == [], name
    assert isinstance(gw.__version__, str)


def test_every_stage_keeps_its_options_and_their_defaults():
    now = {(kind, name): options for kind, name, options, _ in gw.catalog()}
    for kind, name, options in SURFACE["catalog"]:
        assert set(options) <= set(now[kind, name]), name


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_keeps_its_flags(command):
    now = surface.flags(command)
    for flag, choices in SURFACE["commands"][command].items():
        assert (now[flag] is None) == (choices is None), flag
        assert not now[flag] or set(choices) <= set(now[flag]), flag


@pytest.mark.parametrize("name", PICKLES)
def test_an_error_that_the_release_pickled_loads_and_pickles_again(name):
    expected, loaded = dict(surface.errors())[name], pickle.loads(PICKLES[name])
    for error in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert type(error) is getattr(gw, name)
        assert f"a {name}" in str(error)
        for attribute in ("tensor", "offset", "refusal", "minimum"):
            assert getattr(error, attribute, None) == getattr(expected, attribute, None)
