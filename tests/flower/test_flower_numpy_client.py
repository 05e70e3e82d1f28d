"""The NumPyClient recipe of docs/flower.md, between Flower's own ServerApp and ClientApp."""

from types import SimpleNamespace

import numpy as np
import pytest

import gradwire as gw

pytest.importorskip("flwr")
pytest.importorskip("sklearn")

from flwr.app import Array, ArrayRecord, Context, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as message_strategies
from test_docs import ROOT, examples

from examples.flower_digits import LocalGrid
from gradwire.flower import CompressedLegacyStrategy, compression_mod

pytestmark = pytest.mark.timeout(60)

MODEL = [np.zeros((8, 8), "f"), np.ones(8, "f")]
DRIFT = np.random.default_rng(0).uniform(0.5, 1, (8, 8)).astype("f")


def serve(server, client):
    grid = LocalGrid(client, 3)
    grid.run = SimpleNamespace(run_id=1)
    server(grid, Context(1, 1, {}, RecordDict(), {}))


def record_models(fedavg):
    models = []
    fedavg.evaluate_fn = lambda number, arrays, config: models.append(arrays)
    return models


class Drifting(NumPyClient):
    def fit(self, parameters, config):
        assert config == {"rate": 1}
        return [parameters[0] + DRIFT, parameters[1] / 2], 5, {}

    def evaluate(self, parameters, config):
        return 0.0, 5, {}


def run(rounds, mods=(compression_mod,), **options):
    fedavg = FedAvg(
        initial_parameters=ndarrays_to_parameters(MODEL), on_fit_config_fn=lambda _: {"rate": 1}
    )
    models = record_models(fedavg)
    strategy = CompressedLegacyStrategy(fedavg, "topk(ratio=0.25)", **options)
    components = ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=rounds))
    client = ClientApp(lambda context: Drifting().to_client(), mods=list(mods))
    serve(ServerApp(server_fn=lambda context: components), client)
    return models[-1], strategy.traffic


def test_the_recipe_learns_on_a_small_part_of_the_bytes():
    (source,) = [one for one in examples(ROOT / "docs" / "flower.md") if "NumPyClient" in one]
    exec(source, recipe := {})
    models = record_models(recipe["fedavg"])
    serve(recipe["server"], recipe["client"])
    truth, traffic = recipe["TRUTH"], recipe["strategy"].traffic
    assert np.linalg.norm(models[-1][0] - truth) < 0.02 * np.linalg.norm(truth)
    assert len(traffic) == 30
    assert all(0 < one.up < one.down / 30 and not one.dropped for one in traffic.values())


@pytest.mark.parametrize("error_feedback", [True, False])
def test_feedback_lasts_across_rounds_as_in_one_encoder(error_feedback, caplog):
    (weight, variance), _ = run(6, error_feedback=error_feedback)
    encoder = gw.Encoder("topk(ratio=0.25)", error_feedback=error_feedback)
    expected = sum(gw.decode(encoder.encode(DRIFT)) for _ in range(6))
    np.testing.assert_allclose(weight, expected, atol=1e-4)
    assert weight.all() == error_feedback
    np.testing.assert_allclose(variance, MODEL[1] / 64, rtol=1e-5)
    assert "gradwire" not in " ".join(caplog.messages)


def cut(content):
    (array,) = content["fitres.parameters"].values()
    content["fitres.parameters"] = ArrayRecord({"0": Array("", (), array.stype, array.data[:-3])})


def plain_nan(content):
    content["fitres.parameters"] = ArrayRecord([MODEL[0] + np.nan, MODEL[1]])


def negative_weight(content):
    content["fitres.num_examples"]["num_examples"] = -10


@pytest.mark.parametrize("spoil", [cut, plain_nan, negative_weight])
def test_a_bad_reply_is_dropped_and_the_others_count(spoil):
    def spoiling(message, context, call_next):
        reply = call_next(message, context)
        if context.node_id == 100 and "fitres.parameters" in reply.content:
            spoil(reply.content)
        return reply

    (weight, _), traffic = run(1, [spoiling, compression_mod])
    assert list(traffic[1].dropped) == [100]
    np.testing.assert_allclose(weight, gw.decode(gw.encode(DRIFT, "topk(ratio=0.25)")), rtol=1e-6)


def test_a_client_without_the_mod_takes_part_uncompressed(monkeypatch, caplog):
    monkeypatch.setattr(Drifting, "fit", lambda self, model, config: ([DRIFT, model[1]], 5, {}))
    (weight, _), _ = run(2, mods=[])
    np.testing.assert_allclose(weight, DRIFT, rtol=1e-6)
    assert sum("got an uncompressed reply" in text for text in caplog.messages) == 1


def test_a_strategy_of_the_message_api_is_refused():
    with pytest.raises(gw.InputError, match=r"flwr\.server\.strategy"):
        CompressedLegacyStrategy(message_strategies.FedAvg())
