"""Plans are plain data, and a method cannot change what it is told."""

import pickle

import numpy as np
import pytest
from samples import METHODS, gradient

import gradwire as gw
from gradwire.methods.budget.state import WarmStart
from gradwire.methods.rules import Rules
from gradwire.methods.segments import encode_segment
from gradwire.tensors.structure import MAPPING
from gradwire.write.feedback.state import SavedState
from gradwire.write.message import MessageWriter


def planned(tensor, codec):
    message = MessageWriter(
        MAPPING, metadata=None, seed=1, nonfinite="raise", base=None, version=None, threads=1
    )
    ((job, plan),) = message.plans([("w", tensor)], Rules(codec))
    return job.context, plan


@pytest.mark.parametrize("codec", METHODS)
def test_a_plan_survives_pickling_and_gives_the_same_bytes_twice(codec):
    context, plan = planned(gradient(60, 80), codec)

    def written(segments):
        return [b"".join(encode_segment(one, context).parts) for one in segments]

    first = written(plan.segments)
    assert written(plan.segments) == first == written(pickle.loads(pickle.dumps(plan)).segments)
    message = gw.encode({"w": gradient(60, 80)}, codec, seed=1)
    # The last segment is marked in its first byte.
    assert all(segment[1:] in message for segment in first)


def test_a_plug_in_cannot_change_its_context():
    class Meddling(gw.Selector):
        name = "meddling"

        def select(self, values, context):
            context.size = 1

    with pytest.raises(AttributeError):
        gw.encode(np.ones(4), Meddling())


def test_a_warm_start_takes_what_it_can_use_of_a_saved_state():
    encoder = gw.Encoder("budget(bits=1)")
    encoder.encode({"w": gradient(60, 80)})
    saved = gw.decode(encoder.state_dict()["warm"]["w"])
    assert set(saved) == {"basis", "curves", "age", "energy", "flatness"}
    arrays = {name: one if one.ndim else float(one) for name, one in saved.items()}
    assert WarmStart.of(SavedState(arrays)).forecast.energy == arrays["energy"]
    for change in {"curves": np.ones((2, 3))}, {"age": None}, {"flatness": np.ones(2)}:
        state = WarmStart.of(SavedState(arrays | change))
        assert state.basis is arrays["basis"] and state.forecast is None
    assert WarmStart.of(SavedState({"other": 1.0})) == WarmStart()
