"""The server's side for `NumPyClient`: a wrapper round a strategy of `flwr.server.strategy`."""

from collections.abc import Collection
from dataclasses import replace

from flwr.app import Array, ArrayRecord
from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

import gradwire as gw

from .choices import checked_codec, checked_decay, checked_seed
from .planner import Planner
from .protocol import FIT_MODEL, NAME, Plan, Tensors, log, to_tensors
from .strategy import Traffic
from .uplink import check_plain, decode_update

_NUMPY = "numpy.ndarray"


class CompressedLegacyStrategy(Strategy):
    """As `CompressedStrategy`, for `NumPyClient`s with `compression_mod`. It has no downlink.

    `strategy` gets each result as a whole model that has been checked; a bad one is logged, and
    reaches it as a failure. Tensors are named by their places in the list: "0", "1" and so on.
    """

    def __init__(
        self,
        strategy: Strategy,
        codec: gw.CodecLike = "budget(bits=1)",
        *,
        exact: Collection[str] | None = None,
        error_feedback: bool = True,
        decay: float = 1.0,
        seed: int | None = None,
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise gw.InputError(
                f"expected an instance of a strategy from flwr.server.strategy, not {strategy!r}"
            )
        self.strategy, self.codec = strategy, checked_codec(codec)
        self.traffic: dict[int, Traffic] = {}
        self._planner = Planner(exact, checked_decay(decay, error_feedback), checked_seed(seed))
        self._sent: dict[str, Plan] = {}
        self._warned = False

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        chosen = self.strategy.configure_fit(server_round, parameters, client_manager)
        # Clients usually share one model.
        models = {id(ins.parameters): ins.parameters for _, ins in chosen}
        plans = {key: self._plan(model) for key, model in models.items()}
        self._sent, instructed = {}, []
        for client, ins in chosen:
            self._traffic(server_round).down += _size(ins.parameters)
            if plan := plans[id(ins.parameters)]:
                self._sent[client.cid] = plan
                instructions = replace(plan.instructions, record=FIT_MODEL).to_bytes()
                ins = FitIns(ins.parameters, {**ins.config, NAME: instructions})
            instructed.append((client, ins))
        return instructed

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        traffic, checked, failures = self._traffic(server_round), [], list(failures)
        no_weight = all(result.num_examples <= 0 for _, result in results)
        for client, result in results:
            traffic.up += _size(result.parameters)
            try:
                if result.num_examples < 0 or no_weight:
                    raise gw.InputError(f"num_examples is {result.num_examples}, so has no weight")
                if plan := self._sent.get(client.cid):
                    result = replace(result, parameters=self._decoded(result.parameters, plan))
                checked.append((client, result))
            except gw.GradwireError as error:
                node = client.node_id
                log.warning("Round %d: dropped the reply of node %d: %s", server_round, node, error)
                traffic.dropped[node] = str(error)
                failures.append(error)
        return self.strategy.aggregate_fit(server_round, checked, failures)

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        return self.strategy.initialize_parameters(client_manager)

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        chosen = self.strategy.configure_evaluate(server_round, parameters, client_manager)
        self._traffic(server_round).down += sum(_size(ins.parameters) for _, ins in chosen)
        return chosen

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        return self.strategy.aggregate_evaluate(server_round, results, failures)

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        return self.strategy.evaluate(server_round, parameters)

    def _traffic(self, server_round: int) -> Traffic:
        return self.traffic.setdefault(server_round, Traffic())

    def _plan(self, model: Parameters) -> Plan | None:
        if model.tensor_type != _NUMPY:
            self._warn_once(f"sends plain a model of type {model.tensor_type!r}")
            return None
        return self._planner.plan(_tensors(model), self.codec, None)

    def _decoded(self, reply: Parameters, plan: Plan) -> Parameters:
        if reply.tensor_type != NAME:
            tensors = check_plain(_tensors(reply), plan)
            self._warn_once("got an uncompressed reply: does every client list compression_mod?")
        elif len(reply.tensors) == 1:
            tensors = decode_update(reply.tensors[0], plan)
        else:
            raise gw.MismatchError("the reply's model is not one gradwire message")
        return ndarrays_to_parameters(list(tensors.values()))

    def _warn_once(self, text: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("gradwire's CompressedLegacyStrategy %s", text)


def _size(model: Parameters) -> int:
    return sum(map(len, model.tensors))


def _tensors(model: Parameters) -> Tensors:
    arrays = {str(place): Array("", (), _NUMPY, data) for place, data in enumerate(model.tensors)}
    return to_tensors(ArrayRecord(arrays))
