"""The Flower app that the deployment test runs. It writes what happened to the path in `report`."""

import json
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from gradwire.flower import CompressedStrategy, compression_mod


def damage_one_reply(message, context, call_next):
    due = (context.node_config["partition-id"], message.content["config"]["server-round"]) == (1, 2)
    reply = call_next(message, context)
    if due:
        array = reply.content["arrays"]["gradwire"]
        array.data = array.data[:-1]
    return reply


client = ClientApp(mods=[damage_one_reply, compression_mod])
server = ServerApp()


@client.train()
def train(message, context):
    model = {name: array.numpy() for name, array in message.content["arrays"].items()}
    model["w"] += np.tile(np.float32([3, 2]), 500)
    model["bn.running_var"] /= 2
    arrays = ArrayRecord({name: Array(tensor) for name, tensor in model.items()})
    metrics = MetricRecord({"num-examples": 1})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server.main()
def main(grid, context):
    strategy = CompressedStrategy(FedAvg(fraction_evaluate=0), "topk(ratio=0.5)", downlink="sign")
    model = {"w": Array(np.zeros(1000, "f")), "bn.running_var": Array(np.float32([1, 4]))}
    result = strategy.start(grid, ArrayRecord(model), num_rounds=2, timeout=100)
    report = {name: array.numpy()[:2].tolist() for name, array in result.arrays.items()}
    report["dropped"] = [list(one.dropped.values()) for one in strategy.traffic.values()]
    Path(context.run_config["report"]).write_text(json.dumps(report))
