"""The server's side: a wrapper round another strategy, as Flower's privacy strategies are."""

import copy
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

import gradwire as gw

from .choices import checked_codec, checked_decay, checked_seed
from .downlink import Downlink
from .planner import Planner
from .protocol import FORGET, NAME, Plan, log, model_key, replaced, to_record, to_tensors
from .replies import incompatible_replies, weight_key
from .training import Training, begin_on, digest, last_on
from .uplink import check_plain, decode_update


@dataclass
class Traffic:
    """One round's bytes of array data, over all clients, and why replies were dropped, by node."""

    up: int = 0
    down: int = 0
    dropped: dict[int, str] = field(default_factory=dict)


def _array_bytes(message: Message) -> int:
    records = message.content.array_records.values() if message.has_content() else ()
    return sum(len(array.data) for record in records for array in record.values())


def _outgoing_key(content: RecordDict, arrays: ArrayRecord) -> str | None:
    records = content.array_records
    found = [key for key, record in records.items() if record is arrays] or list(records)
    return found[0] if len(found) == 1 else None


class CompressedStrategy(Strategy):
    """A strategy wrapper: clients with `compression_mod` send their changes under `codec`.

    `strategy` gets each reply as a whole model that has been checked; a bad one is logged, and
    reaches it as an error. `downlink` is a codec for the model's way to the clients. Tensors that
    match a glob in `exact` are never approximated, and by default those are the `BUFFERS`. The
    other arguments are those of each client's `Encoder`. `traffic` has an entry for each round.
    Any other public attribute is that of the wrapped strategy.
    """

    def __init__(
        self,
        strategy: Strategy,
        codec: gw.CodecLike = "budget(bits=1)",
        *,
        downlink: gw.CodecLike | None = None,
        exact: Collection[str] | None = None,
        error_feedback: bool = True,
        decay: float = 1.0,
        seed: int | None = None,
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise gw.InputError(
                f"expected an instance of a strategy from flwr.serverapp.strategy, not {strategy!r}"
            )
        decay, seed = checked_decay(decay, error_feedback), checked_seed(seed)
        self.codec = checked_codec(codec)
        self.traffic: dict[int, Traffic] = {}
        # After the others, which must stay the wrapper's own whatever the strategy has.
        self.strategy = strategy
        self._seed = seed
        self._planner = Planner(exact, decay, self._seed)
        self._downlink = None if downlink is None else Downlink(checked_codec(downlink), self._seed)
        self._sent: dict[int, tuple[Message, Plan]] = {}
        self._training = Training()
        self._run_id: int | None = None
        self._warned: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if not self._passes_through(name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.strategy, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A setting such as `fraction_train` would otherwise read back as set, and do nothing.
        if self._passes_through(name):
            setattr(self.strategy, name, value)
        else:
            super().__setattr__(name, value)

    def _passes_through(self, name: str) -> bool:
        own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        # There is no strategy yet while the object is being made, copied or unpickled.
        return not own and hasattr(vars(self).get("strategy"), name)

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **kwargs: Any) -> Result:
        """As `Strategy.start`. State is kept only if the model is the last call's result."""
        model = digest(initial_arrays)
        if self._training.result != model:
            self.traffic = {}
            self._downlink = self._downlink and Downlink(self._downlink.codec, self._seed)
        elif self._downlink and last_on(grid) != self._training:
            self._downlink.forget_clients()
        self._training = begin_on(grid, model)
        result = super().start(grid, initial_arrays, *args, **kwargs)
        self._training.result = digest(result.arrays) if result.arrays else model
        return result

    def summary(self) -> None:
        down = self._downlink.codec if self._downlink else "plain"
        log.info("\t├──> gradwire: %s up, %s down", self.codec, down)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = self.strategy.configure_train(server_round, arrays, config, grid)
        return self._send(server_round, list(messages), arrays, training=True)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = self.strategy.configure_evaluate(server_round, arrays, config, grid)
        return self._send(server_round, list(messages), arrays, training=False)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies, sent = list(replies), self._sent
        contents, dropped = {}, {}
        for reply in replies:
            node = reply.metadata.src_node_id
            if node in sent and reply.has_content():
                try:
                    contents[node] = self._decoded(reply.content, sent[node][1])
                except gw.GradwireError as error:
                    dropped[node] = str(error)
        if key := weight_key(self.strategy):
            dropped |= incompatible_replies(contents, key)
        # The caller's replies stay as they came, so that a call that fails can be made again.
        checked_replies = [copy.copy(reply) for reply in replies]
        for place, reply in enumerate(checked_replies):
            node = reply.metadata.src_node_id
            if node in dropped:
                why = dropped[node]
                log.warning("Round %d: dropped the reply of node %d: %s", server_round, node, why)
                # As an error and not a gap, since privacy strategies must know who is missing.
                failure = Error(ErrorCode.UNKNOWN, f"dropped by gradwire: {why}")
                checked_replies[place] = Message(failure, reply_to=sent[node][0])
            elif node in contents:
                reply.content = contents[node]
        self.traffic.setdefault(server_round, Traffic()).dropped |= dropped
        result = self.strategy.aggregate_train(server_round, checked_replies)
        self._record_replies(server_round, replies)
        for node in contents:
            self._training.clear(node)
        return result

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        replies = list(replies)
        result = self.strategy.aggregate_evaluate(server_round, list(replies))
        self._record_replies(server_round, replies)
        return result

    def _send(
        self, server_round: int, messages: list[Message], arrays: ArrayRecord, training: bool
    ) -> list[Message]:
        self._sent = {}
        if self._downlink and messages and messages[0].metadata.run_id != self._run_id:
            # Clients drop their copies when a run ends.
            self._downlink.forget_clients()
            self._run_id = messages[0].metadata.run_id
        # Messages usually share one record. Each is kept here, so that its id stays its own.
        plans: dict[int, tuple[ArrayRecord, Plan | None]] = {}
        codec = self.codec if training else None
        for message in messages if training or self._downlink else ():
            content, node = message.content, message.metadata.dst_node_id
            if (key := _outgoing_key(content, arrays)) is None:
                if content.array_records:
                    self._warn_once("cannot tell which ArrayRecord is the model, so sends it plain")
                continue
            if node in self._sent or NAME in content:
                raise gw.InputError(
                    f"a node takes one model at a time, in a message with no record named {NAME!r}"
                )
            record = content.array_records[key]
            if id(record) not in plans:
                # The clients' common copy can follow only one model: a client's own is sent plain.
                downlink = self._downlink if record is arrays else None
                plans[id(record)] = record, self._planner.plan(to_tensors(record), codec, downlink)
            if (plan := plans[id(record)][1]) is None:
                continue
            instructions = replace(plan.instructions, record=key)
            if instructions.decay and self._training.is_stale(node):
                instructions = replace(instructions, decay=FORGET)
            changes: dict[str, Any] = {NAME: instructions.to_record()}
            if self._downlink and instructions.exact_at is not None:
                changes[key] = self._downlink.record_for(node)
            message.content = replaced(content, changes)
            self._sent[node] = message, plan._replace(instructions=instructions)
        self.traffic.setdefault(server_round, Traffic()).down += sum(map(_array_bytes, messages))
        return messages

    def _record_replies(self, server_round: int, replies: list[Message]) -> None:
        self.traffic.setdefault(server_round, Traffic()).up += sum(map(_array_bytes, replies))
        for reply in replies:
            node = reply.metadata.src_node_id
            _, plan = self._sent.get(node, (None, None))
            compressed = plan and plan.instructions.exact_at is not None
            if self._downlink and compressed and reply.has_content():
                self._downlink.confirm(node)

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("gradwire's CompressedStrategy %s", text)

    def _decoded(self, content: RecordDict, plan: Plan) -> RecordDict:
        sent_as = plan.instructions.record
        if (key := model_key(content, sent_as)) is None:
            raise gw.MismatchError(f"the reply has no model under the key {sent_as!r}")
        record = content.array_records[key]
        if all(array.stype != NAME for array in record.values()):
            tensors = check_plain(to_tensors(record), plan)
            self._warn_once("got an uncompressed reply: does every client list compression_mod?")
        elif list(record) == [NAME]:
            tensors = decode_update(record[NAME].data, plan)
        else:
            raise gw.MismatchError("the reply's model is not one gradwire message")
        return replaced(content, {key: to_record(tensors)})
