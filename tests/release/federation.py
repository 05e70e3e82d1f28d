"""A Flower run of the release: each message, each reply, and a client's context half way."""

from contextlib import suppress

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from gradwire.flower import CompressedStrategy, compression_mod

from .common import TOPK, digest, gradient, noise

NODE, SAVED_AT, ROUNDS = 7, 2, 4
MODEL = {"w": noise("w", 32, 48), "bn.running_var": np.ones(4, np.float32), "n": np.array([0.0])}
# The uplink's codec until the context is saved. After that it is TOPK, which repeats.
RUNS = {"topk": TOPK, "budget": "budget(bits=2)"}


class Grid:
    def __init__(self):
        # Recent versions of Flower make no message until their runtime has named the task.
        with suppress(ImportError):
            from flwr.supercore.task_identity import TaskIdentity

            TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1

    def get_node_ids(self):
        return [NODE]


def to_plain(records):
    def plain(record):
        if isinstance(record, ArrayRecord):
            return "arrays", {k: [a.dtype, a.shape, a.stype, a.data] for k, a in record.items()}
        return "config" if isinstance(record, ConfigRecord) else "metrics", dict(record)

    return {key: plain(record) for key, record in records.items()}


def from_plain(saved):
    def record(kind, items):
        if kind == "arrays":
            return ArrayRecord({k: Array(a[0], tuple(a[1]), *a[2:]) for k, a in items.items()})
        return (ConfigRecord if kind == "config" else MetricRecord)(items)

    return RecordDict({key: record(*one) for key, one in saved.items()})


def to_record(tensors):
    return ArrayRecord({name: Array(one) for name, one in tensors.items()})


def to_tensors(record):
    return {name: array.numpy() for name, array in record.items()}


def new_context(state=None):
    return Context(1, NODE, {}, from_plain(state or {}), {})


def new_strategy(codec):
    alone = FedAvg(min_train_nodes=1, min_available_nodes=1)
    exact = ["bn.*", "n"]
    return CompressedStrategy(alone, codec, downlink=TOPK, exact=exact, decay=0.5, seed=1)


def instruct(strategy, number, model):
    (message,) = strategy.configure_train(number, model, ConfigRecord(), Grid())
    return message


def answer(content, context):
    """The client's reply to a message with this content, and what its training function saw."""
    seen = []

    def train(message, context):
        model = to_tensors(message.content["arrays"])
        seen.append([list(message.content), digest(model)])
        number = message.content["config"]["server-round"]
        trained = {name: one + 1 for name, one in model.items()}
        trained["w"] = model["w"] + gradient(f"round {number}")
        records = {"arrays": to_record(trained), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(records), reply_to=message)

    Grid()
    reply = compression_mod(Message(from_plain(content), NODE, "train"), context, train)
    assert not reply.has_error(), reply.error
    return to_plain(reply.content), seen[0]


def aggregate(strategy, number, message, reply):
    model, _ = strategy.aggregate_train(number, [Message(from_plain(reply), reply_to=message)])
    return model
