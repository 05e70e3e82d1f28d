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
        return [
            one if isinstance(one, bytes) else b"".join(encode_segment(one, context).parts)
            for one in segments
        ]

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
    assert set(saved) == {"basis", "history"}
    assert WarmStart.of(SavedState(saved)).history is saved["history"]
    for change in {"history": np.ones((1, 2))}, {"history": 1.0}, {"history": np.ones(3)}:
        state = WarmStart.of(SavedState(saved | change))
        assert np.array_equal(state.basis, saved["basis"]) and state.history is None
    assert WarmStart.of(SavedState({"other": 1.0, "basis": 2.0})) == WarmStart()
