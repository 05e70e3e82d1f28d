"""State across runs, retries and copies; the limit on a context; and requests that do nothing."""

import copy
import pickle
import warnings

import numpy as np
import pytest

import gradwire as gw

pytest.importorskip("flwr")
pytest.importorskip("sklearn")

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import FitIns, ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.compat.common.recorddict_compat import fitins_to_recorddict
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg
from test_flower_rounds import (
    DRIFT,
    MODEL,
    TOPK,
    Federation,
    Recording,
    arrays,
    assert_same,
    drift,
    record,
)

from gradwire.flower import CompressedStrategy, compression_mod


def strategy(**options):
    return CompressedStrategy(FedAvg(), **{"codec": TOPK, "downlink": TOPK, "seed": 1} | options)


def instruct(wrapped, clients, number=1, model=MODEL):
    model = model if isinstance(model, ArrayRecord) else record(model)
    return list(wrapped.configure_train(number, model, ConfigRecord(), clients))


def one_round(wrapped, clients, number, model=MODEL):
    replies = clients.send_and_receive(instruct(wrapped, clients, number, model))
    return arrays(wrapped.aggregate_train(number, replies)[0])


def next_run(clients):
    """As a SuperNode does within a series: another id, and the same state."""
    for context in clients.contexts.values():
        context.run_id = 2**64 - 1


def test_a_residual_does_not_enter_the_next_run_of_a_series():
    clients = Federation()
    first = one_round(strategy(), clients, 1)
    next_run(clients)
    assert_same(one_round(strategy(), clients, 1), first)


@pytest.mark.parametrize("server", [FedAvg, lambda: strategy(downlink=None)])
def test_the_copy_does_not_outlive_its_run(server):
    clients = Federation()
    clients.run(strategy())
    next_run(clients)
    clients.run(server())
    assert "gradwire.copy" not in clients.contexts[100].state


def test_a_strategy_that_outlives_its_run_sends_whole_copies():
    identity = pytest.importorskip("flwr.supercore.task_identity").TaskIdentity
    clients, wrapped = Federation(), strategy()
    model = one_round(wrapped, clients, 1)
    next_run(clients)
    identity.run_id = 2  # The next Federation sets it back.
    messages = instruct(wrapped, clients, 2, model)
    assert all("whole" in message.content["arrays"] for message in messages)


@pytest.mark.parametrize("same_object", [True, False])
@pytest.mark.parametrize("downlink", [None, TOPK])
def test_a_second_training_in_one_run_starts_afresh(same_object, downlink):
    clients, wrapped = Federation(), strategy(downlink=downlink)
    first, traffic = clients.run(wrapped, 3), copy.deepcopy(wrapped.traffic)
    wrapped = wrapped if same_object else strategy(downlink=downlink)
    assert_same(clients.run(wrapped, 3), first)
    assert wrapped.traffic == traffic


def test_a_second_training_draws_from_its_own_seed():
    clients, options = Federation(), {"codec": "randk(ratio=0.5)", "downlink": None}
    clients.run(strategy(**options), 2)
    expected = Federation().run(strategy(**options, seed=2), 2)
    assert_same(clients.run(strategy(**options, seed=2), 2), expected)


def test_a_client_that_joins_the_second_training_late_starts_afresh_too():
    def second_training(clients):
        clients.away = {100}
        model = clients.run(strategy(downlink=None), 1)
        clients.away = set()
        return clients.run(strategy(downlink=None), 2, model)

    used = Federation()
    used.run(strategy(downlink=None), 2)
    assert_same(second_training(used), second_training(Federation()))


def test_a_strategy_serves_other_clients_with_the_same_ids():
    wrapped = CompressedStrategy(Recording(), TOPK, downlink=TOPK)
    Federation().run(wrapped, 1, Federation().run(wrapped, 2))
    assert len(wrapped.strategy.models) == 3


@pytest.mark.parametrize(
    "clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_training_goes_on_from_its_result_with_the_strategy_or_a_copy(clone):
    clients, wrapped = Federation(), strategy()
    model = clients.run(wrapped, 2)
    assert_same(clients.run(clone(wrapped), 2, model), Federation().run(strategy(), 4))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_strategy_can_be_copied_within_a_round(clone):
    clients, wrapped = Federation(), strategy()
    replies = clients.send_and_receive(
        instruct(wrapped, clients, 2, one_round(wrapped, clients, 1))
    )
    found = clone(wrapped).aggregate_train(2, copy.deepcopy(replies))[0]
    assert_same(arrays(found), arrays(wrapped.aggregate_train(2, replies)[0]))


@pytest.mark.parametrize("downlink", [None, TOPK])
def test_training_that_fails_can_be_tried_again(downlink):
    def retrying(message, context, call_next):
        try:
            return call_next(message, context)
        except MemoryError:
            return call_next(message, context)

    def train(model, share):
        attempts.append(share)
        if len(attempts) % 2:
            raise MemoryError
        return drift(model, share)

    attempts, clients = [], Federation(train, mods=[retrying, compression_mod])
    expected = Federation().run(strategy(downlink=downlink), 3)
    assert_same(clients.run(strategy(downlink=downlink), 3), expected)


@pytest.mark.parametrize("downlink", [None, TOPK])
def test_a_message_that_is_delivered_twice_counts_once(downlink):
    class Repeating(Federation):
        def deliver(self, message):
            super().deliver(message)
            return super().deliver(message)

    expected = Federation().run(strategy(downlink=downlink), 3)
    assert_same(Repeating().run(strategy(downlink=downlink), 3), expected)


def test_a_lost_reply_costs_what_it_carried_and_no_more():
    def lose_the_first(reply):
        sent.append(gw.decode(reply.content["arrays"]["gradwire"].data)["w"])
        return len(sent) == 1 and Message(Error(4, "gone"), metadata=reply.metadata)

    def after(server_round, model):
        # The last round sends everything, so no residual is left.
        wrapped.codec = "topk(ratio=1)" if server_round == 2 else TOPK

    sent, clients = [], Federation(tamper=lose_the_first)
    wrapped = CompressedStrategy(Recording(), TOPK)
    clients.run(wrapped, 3, after=after)
    assert np.allclose(sent[1] + sent[2], 3 * DRIFT["w"] - sent[0], atol=1e-5)
    assert len(wrapped.strategy.models) == 3


def test_a_client_whose_context_was_not_saved_does_not_train_from_an_old_copy():
    clients, wrapped = Federation(), strategy()
    model = record(one_round(wrapped, clients, 1))
    before = copy.deepcopy(clients.contexts[100])
    messages = wrapped.configure_evaluate(1, model, ConfigRecord(), clients)
    wrapped.aggregate_evaluate(1, clients.send_and_receive(messages))
    clients.contexts[100] = before
    replies = clients.send_and_receive(instruct(wrapped, clients, 2, model))
    assert [reply.has_error() for reply in replies] == [True, False, False]


def test_an_aggregation_that_fails_can_be_made_again():
    class FailingOnce(FedAvg):
        failed = False

        def aggregate_train(self, server_round, replies):
            if not self.failed:
                self.failed = True
                raise KeyboardInterrupt
            return super().aggregate_train(server_round, replies)

    def poison(reply):
        reply.content["arrays"] = record(MODEL | {"w": MODEL["w"] * np.nan})

    clients, wrapped = Federation(tamper=poison), CompressedStrategy(FailingOnce(), TOPK)
    replies = clients.send_and_receive(instruct(wrapped, clients))
    with pytest.raises(KeyboardInterrupt):
        wrapped.aggregate_train(1, replies)
    found, unbroken = arrays(wrapped.aggregate_train(1, replies)[0]), strategy(downlink=None)
    assert_same(found, one_round(unbroken, Federation(tamper=poison), 1))
    assert wrapped.traffic == unbroken.traffic


def test_attributes_of_the_wrapped_strategy_pass_through():
    class Accounting(DifferentialPrivacyServerSideFixedClipping):
        codec = "its own"

        def privacy_spent(self):
            return self.noise_multiplier * 3

    inner = Accounting(FedAvg(), 0.5, 1.0, 3)
    wrapped = CompressedStrategy(inner, TOPK)
    assert wrapped.privacy_spent() == 1.5
    wrapped.clipping_norm, wrapped.note, wrapped.codec = 2.0, "mine", "sign"
    assert (inner.clipping_norm, inner.codec, hasattr(inner, "note")) == (2.0, "its own", False)
    assert wrapped.strategy is inner
    assert not hasattr(wrapped, "missing")


@pytest.mark.parametrize(
    ("millions", "options"),
    [(540, {"downlink": None}), (270, {}), (540, {"error_feedback": False})],
)
def test_a_model_too_large_for_a_context_is_refused_before_any_client_trains(
    millions, options, monkeypatch
):
    # Each layer is a million values that take no memory.
    monkeypatch.setattr(Array, "numpy", lambda self: np.broadcast_to(np.float32(0), self.shape))
    layer = Array("float32", (1000, 1000), "numpy.ndarray", b"")
    model = ArrayRecord({f"layer{n}": layer for n in range(millions)})
    with pytest.raises(gw.InputError, match=r"2,147,483,647 bytes \(2 GiB\)"):
        instruct(strategy(**options), Federation(), 1, model)


@pytest.mark.parametrize("options", [{"error_feedback": False}, {"exact": ["w"]}])
def test_what_a_client_does_not_keep_does_not_count(options, monkeypatch):
    monkeypatch.setattr("gradwire.flower.state.MAX_BYTES", MODEL["w"].nbytes)
    with pytest.raises(gw.InputError, match="limit"):
        Federation().run(strategy(downlink=None))
    assert Federation().run(strategy(downlink=None, **options))["steps"] == 2


def test_a_client_refuses_to_outgrow_its_context(monkeypatch):
    clients = Federation()
    messages = instruct(strategy(downlink=None), clients)
    monkeypatch.setattr("gradwire.flower.state.MAX_BYTES", MODEL["w"].nbytes)
    assert "limit on a context" in clients.send_and_receive(messages)[0].error.reason
    assert not clients.contexts[100].state


def legacy_fit():
    return fitins_to_recorddict(FitIns(ndarrays_to_parameters([MODEL["b"]]), {}), True)


def secagg_setup():
    numbers = {Key.SAMPLE_NUMBER: 3, Key.SHARE_NUMBER: 3, Key.THRESHOLD: 2}
    ranges = {Key.CLIPPING_RANGE: 8.0, Key.TARGET_RANGE: 1 << 22, Key.MOD_RANGE: 1 << 32}
    settings = {Key.STAGE: Stage.SETUP, Key.MAX_WEIGHT: 10.0} | numbers | ranges
    return RecordDict({RECORD_KEY_CONFIGS: ConfigRecord(settings)})


@pytest.mark.parametrize(
    ("words", "content", "mods"),
    [("NumPyClient", legacy_fit, []), ("SecAgg+", secagg_setup, [secaggplus_mod])],
)
def test_the_mod_says_once_a_run_that_it_does_nothing(words, content, mods, caplog):
    class Client(NumPyClient):
        def fit(self, parameters, config):
            return parameters, 1, {}

    def client_fn(context):
        return Client().to_client()

    clients, app = Federation(), ClientApp(client_fn, [compression_mod, *mods])
    context, counts = clients.contexts[100], []
    for number in range(3):
        if number == 2:
            next_run(clients)
        context.state.pop("secaggplus_state", None)
        assert app(Message(content(), 100, "train"), context).has_content()
        counts.append(caplog.text.count(f"does nothing with {words}"))
    assert counts == [1, 1, 2]


def test_the_server_says_once_that_replies_come_uncompressed(caplog):
    Federation().run(strategy(downlink=None), 2)
    assert "uncompressed" not in caplog.text
    Federation(mods=[]).run(strategy(downlink=None), 2)
    assert caplog.text.count("uncompressed") == 1


def test_the_server_says_once_that_it_cannot_find_the_model(caplog):
    class TwoModels(FedAvg):
        def configure_train(self, server_round, model, config, grid):
            content = RecordDict({"student": record(MODEL), "teacher": record(MODEL)})
            return [Message(content, node, "train") for node in grid.get_node_ids()]

    instruct(CompressedStrategy(TwoModels()), Federation())
    assert caplog.text.count("cannot tell which") == 1


def test_two_globs_with_equal_budgets_have_one_each():
    rules = {"a*": "budget(bytes=500)", "b*": "budget(bytes=500)"}
    model = {"a": MODEL["w"], "b": MODEL["w"]}
    clients = Federation(lambda model, share: {"a": model["a"] + DRIFT["w"], "b": -model["b"]})
    replies = clients.send_and_receive(
        instruct(CompressedStrategy(FedAvg(), rules), clients, 1, model)
    )
    info = gw.inspect(replies[0].content["arrays"]["gradwire"].data)
    assert [300 < tensor.size <= 500 for tensor in info.tensors] == [True, True]


@pytest.mark.parametrize("direction", ["codec", "downlink"])
def test_a_rule_that_matches_nothing_warns_once(direction):
    rules = {"*.bais": "raw", "*running_var": "raw", "[wb]": TOPK}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Federation().run(strategy(**{direction: rules}), 3)
    (text,) = [str(one.message) for one in caught if issubclass(one.category, UserWarning)]
    assert "*.bais" in text
    assert "running_var" not in text


@pytest.mark.parametrize("direction", ["codec", "downlink"])
@pytest.mark.parametrize("schedule", [lambda step: TOPK, lambda step, *_: TOPK])
def test_a_schedule_is_refused_when_the_strategy_is_made(direction, schedule):
    with pytest.raises(gw.CodecError, match="schedule"):
        strategy(**{direction: schedule})
