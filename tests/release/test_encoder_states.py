"""An `Encoder` resumes from the states that the release saved."""

import numpy as np
import pytest

import gradwire as gw

from .common import TOPK, read_packed, squared_error
from .encoders import REPEATABLE, SAVED_AT, STEPS, WARM, carry_on, summary

SAVED = read_packed("encoders.msgpack.xz")


def restored(name, codec, options):
    encoder = gw.Encoder(codec, **options)
    encoder.load_state_dict(SAVED[name]["state"])
    found, expected = summary(encoder), SAVED[name]["summary"]
    for totals in ("last", "total"):
        found[totals] = {field: found[totals][field] for field in expected[totals]}
    assert found == expected
    return encoder


@pytest.mark.parametrize("name", REPEATABLE)
def test_a_run_goes_on_as_it_did_in_the_release(name):
    inputs, codec, options = REPEATABLE[name]
    assert carry_on(restored(name, codec, options), inputs) == SAVED[name]["after"]


@pytest.mark.parametrize("name", WARM)
def test_a_state_with_warm_starts_goes_on_under_another_codec(name):
    inputs, _, options = WARM[name]
    assert carry_on(restored(name, TOPK, options), inputs) == SAVED[name]["after"]


@pytest.mark.parametrize("name", WARM)
def test_a_state_with_warm_starts_goes_on_under_its_own_codec(name):
    inputs, codec, options = WARM[name]
    encoder = restored(name, codec, options)
    unsent = encoder.residuals["w"].astype(float)
    for step in range(SAVED_AT, STEPS):
        data = encoder.encode(inputs(step))
        assert len(data) <= (384 if name == "budget" else 600)
        assert squared_error(gw.decode(data), inputs(step)) < 0.05
        unsent += inputs(step)["w"] - gw.decode(data)["w"]
    assert np.allclose(encoder.residuals["w"], unsent, rtol=0, atol=1e-5)
