"""The mod and the wrapper between Flower's own ClientApp and strategies, in one process."""

import copy
import logging
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import gradwire as gw

pytest.importorskip("flwr")
pytest.importorskip("sklearn")

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp import strategy as strategies
from flwr.serverapp.strategy import FedAvg

from examples import flower_digits
from gradwire.flower import BUFFERS, CompressedStrategy, compression_mod

TOPK = "topk(ratio=0.25)"
RNG = np.random.default_rng(0)
MODEL = {
    "w": RNG.standard_normal((32, 32), "f"),
    "bn.running_var": np.full(8, 1e-3, "f"),
    "b": RNG.standard_normal(32, "f"),
    "steps": np.array(0),
}
DRIFT = {name: RNG.uniform(0.05, 0.1, MODEL[name].shape).astype("f") for name in ("w", "b")}


def record(tensors):
    return ArrayRecord({name: Array(np.asarray(tensor)) for name, tensor in tensors.items()})


def arrays(given):
    return {name: array.numpy() for name, array in given.items()}


def drift(model, share):
    moved = {name: model[name] + (share + 1) * DRIFT[name] for name in DRIFT}
    variance = model["bn.running_var"] * np.linspace(0.01, 2, 8, dtype="f")
    return model | moved | {"bn.running_var": variance, "steps": np.int64(model["steps"]) + 2}


class Federation(flower_digits.LocalGrid):
    """Three clients. `tamper(reply)` acts for the first, after its mod; `seen` is what they got."""

    def __init__(self, train=drift, mods=(compression_mod,), tamper=None):
        super().__init__(ClientApp(mods=list(mods)), 3)
        self.tamper, self.seen, self.away = tamper, [], set()

        @self.app.train()
        def _(message, context):
            model = arrays(message.content["arrays"])
            self.seen.append(model)
            # As much client code does, it answers in the records that it was given.
            content = message.content
            trained = record(train(model, context.node_config["partition-id"]))
            if len(mods) > 1:  # Flower's own mods do not allow for that.
                content["arrays"] = ArrayRecord()
            content["arrays"].clear()
            content["arrays"].update(trained)
            content["metrics"] = MetricRecord({"num-examples": 5, "train_loss": 1.0})
            return Message(content, reply_to=message)

        @self.app.evaluate()
        def _(message, context):
            self.evaluated = arrays(message.content["arrays"])
            metrics = MetricRecord({"num-examples": 5, "loss": 1.0})
            return Message(RecordDict({"metrics": metrics}), reply_to=message)

    def get_node_ids(self):
        return [node for node in self.contexts if node not in self.away]

    def deliver(self, message):
        reply = super().deliver(message)
        is_first = (message.metadata.dst_node_id, message.metadata.message_type) == (100, "train")
        return (self.tamper and is_first and self.tamper(reply)) or reply

    def run(self, strategy, rounds=1, model=MODEL, after=None):
        return arrays(strategy.start(self, record(model), rounds, evaluate_fn=after).arrays)


class Recording(FedAvg):
    def aggregate_train(self, server_round, replies):
        self.replies = list(replies)
        self.models = [arrays(r.content["arrays"]) for r in self.replies if r.has_content()]
        return super().aggregate_train(server_round, self.replies)


def assert_same(found, expected):
    def forms(model):
        return [(name, t.dtype, t.shape, t.tobytes()) for name, t in model.items()]

    assert forms(found) == forms(expected)


def gap(a, b):
    return max(np.abs(a[name] - b[name]).max() for name in DRIFT)


@pytest.mark.parametrize("downlink", [None, "lossless"])
def test_lossless_is_fedavg_to_the_bit(downlink):
    found = Federation().run(CompressedStrategy(FedAvg(), "lossless", downlink=downlink), 3)
    assert_same(found, Federation(mods=[]).run(FedAvg(), 3))


@pytest.mark.parametrize(
    "make",
    [
        *(strategies.FedAdam, strategies.FedYogi, strategies.FedMedian, strategies.FedTrimmedAvg),
        lambda: strategies.FedAvgM(server_momentum=0.5),
        lambda: strategies.FedProx(proximal_mu=0.1),
        lambda: strategies.DifferentialPrivacyServerSideFixedClipping(FedAvg(), 0.0, 1.0, 3),
    ],
)
def test_other_strategies_get_what_they_would_have(make):
    def train(model, share):
        return {name: model[name] + (share + 1) * DRIFT[name] for name in DRIFT}

    model = {name: MODEL[name] for name in DRIFT}
    wrapped = CompressedStrategy(make(), "affine(bits=12)", downlink="affine(bits=12)")
    plain = Federation(train, mods=[]).run(make(), 3, model)
    assert gap(Federation(train).run(wrapped, 3, model), plain) < 1e-3


def test_the_mod_is_outermost_when_listed_first():
    def train(model, share):
        return {"w": model["w"] + 1}

    inner = strategies.DifferentialPrivacyClientSideFixedClipping(FedAvg(), 0.0, 0.5, 3)
    wrapped = CompressedStrategy(inner, "affine(bits=12)", downlink="lossless")
    clients = Federation(train, mods=[compression_mod, fixedclipping_mod])
    found = clients.run(wrapped, 1, {"w": MODEL["w"]})
    assert np.linalg.norm(found["w"] - MODEL["w"]) == pytest.approx(0.5, rel=1e-3)


def test_feedback_delivers_in_the_end_what_a_round_left_out():
    plain = Federation(mods=[]).run(FedAvg(), 20)
    kept, lost = (
        Federation().run(CompressedStrategy(FedAvg(), TOPK, error_feedback=on), 20)
        for on in (True, False)
    )
    assert gap(kept, plain) < 0.7 < 2 < gap(lost, plain)


def test_all_state_is_in_the_context():
    class Restarting(Federation):
        def deliver(self, message):
            self.contexts = copy.deepcopy(self.contexts)
            return super().deliver(message)

    def strategy():
        return CompressedStrategy(FedAvg(), "randk(ratio=0.5)", downlink=TOPK, seed=1)

    clients = Restarting()
    assert_same(clients.run(strategy(), 3), Federation().run(strategy(), 3))
    assert set(clients.contexts[100].state) == {"gradwire.feedback", "gradwire.copy"}


def test_clients_with_one_seed_draw_differently():
    inner = Recording()
    Federation().run(CompressedStrategy(inner, "randk(ratio=0.1)", seed=1))
    assert len({(model["w"] != MODEL["w"]).tobytes() for model in inner.models}) == 3


@pytest.mark.parametrize("downlink", [None, "sign"])
def test_buffers_and_counters_stay_exact(downlink):
    found = Federation().run(CompressedStrategy(FedAvg(), "sign", downlink=downlink), 4)
    plain = Federation(mods=[]).run(FedAvg(), 4)
    assert_same(*({n: model[n] for n in ("bn.running_var", "steps")} for model in (found, plain)))


def test_a_counter_reaches_the_strategy_as_the_integer_that_it_is():
    inner = Recording()
    clients = Federation(lambda model, share: model | {"steps": np.array(2**53 + 1)})
    clients.run(CompressedStrategy(inner, "sign"), 2)
    assert inner.models[0]["steps"].item() == 2**53 + 1


@pytest.mark.parametrize(
    ("names", "options", "exact"),
    [
        (["0", "1"], {}, [False, True]),
        (["0", "1"], {"exact": []}, [False, False]),
        (["w", "b"], {"exact": ["w*"]}, [True, False]),
        (["w", "b"], {"codec": {"b": "raw", "*": "sign"}}, [False, True]),
        (["w", "b"], {"codec": lambda n, shape, d: "raw" if shape[1:] else "sign"}, [True, False]),
    ],
)
def test_choosing_what_is_exact(names, options, exact):
    inner, target = Recording(), dict(zip(names, DRIFT.values(), strict=True))
    model = dict(zip(names, (MODEL["w"], MODEL["b"]), strict=True))
    wrapped = CompressedStrategy(inner, **{"codec": "sign"} | options)
    Federation(lambda *_: target).run(wrapped, 1, model)
    assert [np.array_equal(inner.models[0][name], target[name]) for name in names] == exact


def test_a_mask_of_infinities_is_no_fault():
    model = MODEL | {"mask": np.array([0, -np.inf], "f")}
    found = Federation().run(CompressedStrategy(FedAvg(), TOPK, downlink=TOPK), 2, model)
    assert found["mask"].tolist() == [0, -np.inf]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_mask_does_not_excuse_other_values(value):
    model = MODEL | {"mask": np.array([0, -np.inf], "f")}
    tamper = sends(gw.encode(model | {"mask": np.array([0, value], "f")}))
    wrapped = CompressedStrategy(FedAvg(), TOPK)
    assert Federation(tamper=tamper).run(wrapped, 1, model)["mask"].tolist() == [0, -np.inf]
    assert list(wrapped.traffic[1].dropped) == [100]


def test_a_glob_that_matches_nothing_is_logged_once(caplog):
    with caplog.at_level(logging.WARNING, "flwr.gradwire"):
        Federation().run(CompressedStrategy(FedAvg(), TOPK, exact=[*BUFFERS, "b", "*.bais"]), 2)
    assert caplog.text.count("No tensor's name") == caplog.text.count("*.bais") == 1


def test_numpy_numbers_serve_as_options():
    def run(seed, decay):
        wrapped = CompressedStrategy(FedAvg(), "randk(k=9)", seed=seed, decay=decay)
        return Federation().run(wrapped, 2)

    assert_same(run(np.int64(3), np.float32(0.5)), run(3, 0.5))


@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_other_float_dtypes(dtype):
    clients = Federation(lambda model, share: {"w": model["w"] + 1, "s": model["s"] + 1})
    model = {"w": np.zeros((4, 4), dtype), "s": np.zeros((), dtype)}
    found = clients.run(CompressedStrategy(FedAvg(), "sign", downlink="sign"), 2, model)
    assert found["w"].dtype == dtype
    assert np.allclose([found["w"][0, 0], found["s"]], 2, atol=0.01)


def test_the_shared_record_dict_is_left_as_it_was():
    class Keeping(FedAvg):
        def configure_train(self, *arguments):
            messages = list(super().configure_train(*arguments))
            self.shared = messages[0].content
            return messages

    inner, clients, model = Keeping(), Federation(), record(MODEL)
    wrapped = CompressedStrategy(inner, TOPK, downlink=TOPK)
    messages = wrapped.configure_train(1, model, ConfigRecord(), clients)
    assert list(inner.shared) == ["arrays", "config"]
    assert inner.shared["arrays"] is model
    assert_same(arrays(model), MODEL)
    content = messages[0].content
    before = list(content), content["arrays"]
    clients.app(messages[0], clients.contexts[messages[0].metadata.dst_node_id])
    assert (list(content), content["arrays"]) == before


def sends(data):
    def tamper(reply):
        wrapped = Array("uint8", (len(data),), "gradwire", data)
        reply.content["arrays"] = ArrayRecord({"gradwire": wrapped})

    return tamper


def sets(key, value):
    return lambda reply: reply.content.update({key: value})


def weighs(weight):
    return sets("metrics", MetricRecord({"num-examples": weight, "train_loss": 1.0}))


def with_w(w):
    return sends(gw.encode(MODEL | {"w": w}, "raw"))


WHOLE = gw.encode(MODEL)
NAN = np.full((32, 32), np.nan, "f")
BAD = {
    "cut": ("ends before", sends(WHOLE[:-1])),
    "flipped": ("checksum", sends(WHOLE[:99] + bytes([WHOLE[99] ^ 1]) + WHOLE[100:])),
    "broadcastable": ("found (1, 32)", with_w(np.ones((1, 32), "f"))),
    "terabytes": ("shape", with_w(gw.Sparse([0], np.ones(1, "f"), (1 << 40,)))),
    "nan": ("NaN", with_w(NAN)),
    "overflowing": ("NaN", with_w(np.full((32, 32), 1e300))),
    "complex": ("complex", with_w(np.ones((32, 32), "F"))),
    "float8": ("float8", with_w(np.ones((32, 32), ml_dtypes.float8_e5m2))),
    "missing": ("lacks", sends(gw.encode({"w": MODEL["w"]}))),
    "extra": ("does not have", sends(gw.encode(MODEL | {"x": np.ones(1)}))),
    "list": ("a list", sends(gw.encode(list(MODEL.values())))),
    "difference": ("base", sends(gw.encode(MODEL, base=MODEL))),
    "plain nan": ("NaN", sets("arrays", record(MODEL | {"w": NAN}))),
    "plain shape": ("found (32,)", sets("arrays", record(MODEL | {"w": MODEL["b"]}))),
    "plain text": ("found <U1", sets("arrays", record(MODEL | {"steps": "a"}))),
    "other stype": ("NumPy", sets("arrays", ArrayRecord({"w": Array("f", (1,), "mine", b"")}))),
    "no model": ("no model", sets("arrays", ConfigRecord())),
    "two models": ("other replies", sets("more", record(MODEL))),
    "nan weight": ("num-examples", weighs(float("nan"))),
    "negative weight": ("num-examples", weighs(-10)),
    "no weight": ("num-examples", sets("metrics", MetricRecord())),
    "other metrics": ("other replies", sets("metrics", MetricRecord({"num-examples": 5}))),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_reply_is_dropped_and_logged_and_the_round_goes_on(case, caplog):
    words, tamper = BAD[case]
    wrapped, others = CompressedStrategy(Recording(), TOPK), Federation()
    others.away = {100}
    with caplog.at_level(logging.WARNING, "flwr.gradwire"):
        found = Federation(tamper=tamper).run(wrapped)
    assert_same(found, others.run(CompressedStrategy(FedAvg(), TOPK)))
    assert words in wrapped.traffic[1].dropped[100]
    assert "dropped the reply of node 100" in caplog.text
    assert [reply.has_error() for reply in wrapped.strategy.replies] == [True, False, False]


def test_a_round_with_no_weight_is_passed_over():
    wrapped = CompressedStrategy(FedAvg(min_train_nodes=1, min_available_nodes=1), TOPK)
    clients = Federation(tamper=weighs(0))
    clients.run(wrapped)
    assert not wrapped.traffic[1].dropped
    clients.away, wrapped.strategy.fraction_evaluate = {101, 102}, 0.0
    clients.run(wrapped)
    assert "0 in every reply" in wrapped.traffic[1].dropped[100]


@pytest.mark.parametrize("name", ["w", "bn.running_var"])
def test_a_client_that_diverges_says_so_and_keeps_its_feedback(name):
    states = []

    def train(model, share):
        diverges = share == 0 and len(states) == 2
        return drift(model, share) | ({name: MODEL[name] * np.inf} if diverges else {})

    def after(server_round, model):
        states.append(dict(clients.contexts[100].state.get("gradwire.feedback", {})))

    clients, inner = Federation(train), Recording()
    found = clients.run(CompressedStrategy(inner, TOPK), 2, after=after)
    assert repr(name) in inner.replies[0].error.reason
    assert states[1] == states[2] != {}
    assert np.isfinite(found[name]).all()


def test_either_side_works_without_the_other():
    plain = Federation(mods=[]).run(FedAvg(), 2)
    assert_same(Federation().run(FedAvg(), 2), plain)
    assert_same(Federation(mods=[]).run(CompressedStrategy(FedAvg(), TOPK), 2), plain)


def test_a_compressed_downlink_is_never_read_as_a_model():
    with pytest.raises(TypeError, match="gradwire"):
        Federation(mods=[]).run(CompressedStrategy(FedAvg(), downlink=TOPK))


@pytest.mark.parametrize("codec", ["lossless", "affine(bits=12)"])
def test_what_the_downlink_loses_is_not_lost_to_the_server(codec):
    clients, wrapped = Federation(), CompressedStrategy(FedAvg(), codec, downlink=TOPK)
    found = clients.run(wrapped, 20)
    assert gap(found, Federation(mods=[]).run(FedAvg(), 20)) < 1e-3
    assert 0 < gap(clients.evaluated, found) < 0.6
    assert wrapped.traffic[20].down < wrapped.traffic[1].down / 2


@pytest.mark.parametrize("absence", [1, 12])
def test_a_client_that_was_away_catches_up(absence):
    def after(server_round, model):
        clients.away = {100} if 1 <= server_round <= absence else set()

    clients, wrapped = Federation(), CompressedStrategy(FedAvg(fraction_evaluate=0), downlink=TOPK)
    clients.run(wrapped, absence + 2, after=after)
    assert_same(clients.seen[-3], clients.seen[-1])
    assert wrapped.traffic[absence + 2].down < wrapped.traffic[1].down


@pytest.mark.parametrize("fault", ["lost state", "wrong copy", "lost reply"])
def test_a_client_out_of_step_is_sent_the_whole_copy(fault):
    def after(server_round, model):
        state, clients.tamper = clients.contexts[100].state, None
        if server_round == 2 and fault == "lost state":
            state.clear()
        elif server_round == 2 and fault == "wrong copy":
            state["gradwire.copy"]["b"] = Array(np.zeros(32, "f"))
        elif server_round == 2:
            clients.tamper = lambda reply: Message(Error(4, "gone"), metadata=reply.metadata)
        elif server_round == 3:
            assert len(inner.models) == 2

    clients, inner = Federation(), Recording(fraction_evaluate=0)
    clients.run(CompressedStrategy(inner, TOPK, downlink=TOPK), 4, after=after)
    assert len(inner.models) == 3
    assert_same(clients.seen[-3], clients.seen[-1])


def test_a_downlink_codec_that_overshoots_cannot_diverge(caplog):
    clients = Federation()
    found = clients.run(CompressedStrategy(FedAvg(), TOPK, downlink="randk(ratio=0.1)"), 5)
    assert gap(clients.evaluated, found) < 1
    assert "sent lossless" in caplog.text


def test_each_client_may_get_a_model_of_its_own():
    class Personal(Recording):
        def configure_train(self, server_round, model, config, grid):
            own = {node: record(MODEL | {"w": MODEL["w"] + node}) for node in grid.get_node_ids()}
            return [Message(RecordDict({"arrays": own[node]}), node, "train") for node in own]

    inner = Personal()
    Federation().run(CompressedStrategy(inner, "affine(bits=12)", downlink=TOPK))
    assert [round((m["w"] - MODEL["w"]).mean()) for m in inner.models] == [100, 101, 102]


def test_a_model_that_changes_shape_starts_afresh():
    clients = Federation(lambda model, share: {"w": model["w"] + 1})
    wrapped = CompressedStrategy(FedAvg(), TOPK, downlink=TOPK)
    for shape in (4, 4), (4, 8):
        assert clients.run(wrapped, 2, {"w": np.zeros(shape, "f")})["w"].shape == shape


def test_traffic_counts_the_bytes_that_a_budget_allows():
    clients = Federation(lambda model, share: {"w": model["w"] + DRIFT["w"]})
    wrapped = CompressedStrategy(FedAvg(), "budget(bits=2)")
    clients.run(wrapped, 1, {"w": MODEL["w"]})
    assert 0 < wrapped.traffic[1].up <= 3 * 1024 * 2 / 8


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (gw.CodecError, {"codec": "budgit(bits=1)"}),
        (gw.CodecError, {"downlink": {"*": "nope"}}),
        (gw.CodecError, {"codec": {"w": "sign"}}),
        (gw.BudgetError, {"codec": "budget(bits=0.01)"}),
        (gw.CodecError, {"codec": {0: "sign"}}),
        (gw.CodecError, {"downlink": {"w": "sign"}}),
        (gw.BudgetError, {"downlink": "budget(bits=0.01)"}),
        (gw.InputError, {"exact": "*.bias"}),
        (gw.InputError, {"exact": iter(["*.bias"])}),
        (gw.InputError, {"exact": 5}),
        (gw.InputError, {"decay": 2}),
        (gw.InputError, {"seed": -1}),
        (gw.InputError, {"strategy": FedAvg}),
    ],
)
def test_a_mistake_shows_on_the_server_before_any_client_trains(error, options):
    clients = Federation()
    with pytest.raises(error):
        clients.run(CompressedStrategy(**{"strategy": FedAvg()} | options))
    assert not clients.seen


def test_without_flower_it_says_what_to_install():
    script = "import sys; sys.modules['flwr'] = None; import gradwire.flower"
    assert b"pip install" in subprocess.run([sys.executable, "-c", script], stderr=-1).stderr


def test_the_example_learns(capsys):
    grid = flower_digits.LocalGrid(flower_digits.client, flower_digits.CLIENTS)
    flower_digits.main(grid, flower_digits.Context(1, 1, {}, RecordDict(), {"rounds": 3}))
    assert float(capsys.readouterr().out.split()[1].rstrip("%;")) > 60
