"""Federated learning on scikit-learn's digits, compressed both ways.

    python examples/flower_digits.py

The two lines marked `gradwire` are all that compression adds. `client` and `server` are ordinary
Flower apps; run as a script, they meet in this process and nothing touches the network.
"""

import copy
from contextlib import suppress
from functools import cache
from itertools import pairwise

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits

from gradwire.flower import CompressedStrategy, compression_mod

CLIENTS, HELD_OUT, WIDTHS = 10, 450, (64, 256, 128, 10)


@cache
def split(seed):
    """Each client's share, uneven in size and in classes, and the held-out set."""
    rng = np.random.default_rng(seed)
    x, y = load_digits(return_X_y=True)
    order = rng.permutation(len(y))
    x, y = (x[order] / 16).astype(np.float32), y[order]
    chances = rng.dirichlet([0.3] * CLIENTS, size=10)
    owner = np.array([-1] * HELD_OUT + [rng.choice(CLIENTS, p=chances[c]) for c in y[HELD_OUT:]])
    return [(x[owner == n], y[owner == n]) for n in range(CLIENTS)], (x[:HELD_OUT], y[:HELD_OUT])


def new_model(seed):
    rng, model = np.random.default_rng(seed), ArrayRecord()
    for n, (inputs, outputs) in enumerate(pairwise(WIDTHS)):
        model[f"w{n}"] = Array(rng.standard_normal((inputs, outputs), "f") * (2 / inputs) ** 0.5)
        model[f"b{n}"] = Array(np.zeros(outputs, "f"))
    return model


def forward(model, x):
    layers = [x]
    for n in range(len(WIDTHS) - 1):
        layers.append(np.maximum(layers[-1], 0) @ model[f"w{n}"] + model[f"b{n}"])
    return layers


def sgd_step(model, x, y, rate=0.1):
    *inputs, logits = forward(model, x)
    odds = np.exp(logits - logits.max(1, keepdims=True))
    slope = (odds / odds.sum(1, keepdims=True) - np.eye(10, dtype="f")[y]) / len(y)
    for n, below in reversed(list(enumerate(inputs))):
        back = (slope @ model[f"w{n}"].T) * (below > 0)
        model[f"w{n}"] -= rate * np.maximum(below, 0).T @ slope
        model[f"b{n}"] -= rate * slope.sum(0)
        slope = back


client = ClientApp(mods=[compression_mod])  # gradwire


@client.train()
def train(message, context):
    config, share = message.content["config"], context.node_config["partition-id"]
    x, y = split(config["seed"])[0][share]
    model = {name: array.numpy() for name, array in message.content["arrays"].items()}
    rng = np.random.default_rng([config["seed"], config["server-round"], share])
    for _ in range(2):
        for batch in np.array_split(rng.permutation(len(y)), max(len(y) // 16, 1)):
            sgd_step(model, x[batch], y[batch])
    arrays = ArrayRecord({name: Array(tensor) for name, tensor in model.items()})
    metrics = MetricRecord({"num-examples": len(y)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


def run(strategy, grid, rounds, seed=0):
    """The held-out accuracy at the start, and after each round."""
    x, y = split(seed)[1]

    def evaluate(server_round, arrays):
        logits = forward({name: array.numpy() for name, array in arrays.items()}, x)[-1]
        return MetricRecord({"accuracy": float((logits.argmax(1) == y).mean())})

    config = ConfigRecord({"seed": seed})
    result = strategy.start(
        grid, new_model(seed), rounds, train_config=config, evaluate_fn=evaluate
    )
    return [metrics["accuracy"] for metrics in result.evaluate_metrics_serverapp.values()]


server = ServerApp()


@server.main()
def main(grid, context):
    plain = FedAvg(fraction_evaluate=0.0)
    strategy = CompressedStrategy(plain, "budget(bits=0.5)", downlink="budget(bits=1)")  # gradwire
    accuracy = run(strategy, grid, rounds=context.run_config.get("rounds", 15))[-1]
    first, *_, last = strategy.traffic.values()
    print(f"accuracy {accuracy:.1%}; the first round sent {first.down:,} bytes of whole models")
    print(f"the last round sent {last.down:,} bytes down and {last.up:,} up")


class LocalGrid:
    """Stands in for a deployment: it hands a copy of each message to the ClientApp, in turn."""

    def __init__(self, app, count):
        self.app = app
        self.contexts = {
            100 + n: Context(1, 100 + n, {"partition-id": n}, RecordDict(), {})
            for n in range(count)
        }
        # Recent versions of Flower make no message until their runtime has named the task.
        with suppress(ImportError):
            from flwr.supercore.task_identity import TaskIdentity

            TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1

    def get_node_ids(self):
        return list(self.contexts)

    def send_and_receive(self, messages, timeout=None):
        in_order = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        return [self.deliver(message) for message in in_order]

    def deliver(self, message):
        return self.app(copy.deepcopy(message), self.contexts[message.metadata.dst_node_id])


if __name__ == "__main__":
    main(LocalGrid(client, CLIENTS), Context(1, 1, {}, RecordDict(), {}))
