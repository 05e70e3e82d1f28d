"""Flower clients resume from the release's contexts, and either side may still be the release."""

import pytest

import gradwire as gw

from .common import TOPK, digest, gradient, read_packed, squared_error

pytest.importorskip("flwr")

from . import federation

SAVED = read_packed("flower.msgpack.xz")


def message_in(reply):
    return reply["arrays"][1]["gradwire"][3]


def assert_answers_as_the_release(rounds, context):
    for one in rounds:
        reply, seen = federation.answer(one["message"], context)
        assert seen == one["seen"]
        assert list(reply) == list(one["reply"])
        found, expected = message_in(reply), message_in(one["reply"])
        assert gw.inspect(found).version == 1
        assert digest(gw.decode(found)) == digest(gw.decode(expected))


@pytest.mark.parametrize("name", SAVED)
def test_a_context_resumes_with_its_feedback_and_its_copy(name):
    context = federation.new_context(SAVED[name]["context"])
    assert_answers_as_the_release(SAVED[name]["rounds"][federation.SAVED_AT :], context)


def test_a_context_goes_on_under_budget():
    saved = SAVED["budget"]
    reply, _ = federation.answer(saved["under budget"], federation.new_context(saved["context"]))
    assert squared_error(gw.decode(message_in(reply)), {"w": gradient("round 3")}) < 0.05


def test_a_new_client_serves_a_released_server():
    assert_answers_as_the_release(SAVED["topk"]["rounds"], federation.new_context())


def test_a_new_server_leads_a_released_client():
    strategy, model = federation.new_strategy(TOPK), federation.to_record(federation.MODEL)
    context = federation.new_context()
    for number, one in enumerate(SAVED["topk"]["rounds"], 1):
        message = federation.instruct(strategy, number, model)
        sent, expected = federation.to_plain(message.content), one["message"]
        # A released client fails on a field that it does not know, and shows any other record.
        assert sent["gradwire"][1] == expected["gradwire"][1]
        assert list(sent["arrays"][1]) == list(expected["arrays"][1])
        assert all(gw.inspect(part[3]).version == 1 for part in sent["arrays"][1].values())
        assert federation.answer(sent, context)[1] == one["seen"]
        model = federation.aggregate(strategy, number, message, one["reply"])
        assert digest(federation.to_tensors(model)) == one["model"]
