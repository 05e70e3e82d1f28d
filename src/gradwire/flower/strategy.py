"""The server's side: a wrapper round another strategy, as Flower's privacy strategies are."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

import gradwire as gw

from .choices import ExactTensors, checked
from .downlink import Downlink
from .layouts import misfits, weight_key
from .protocol import (
    NAME,
    WHOLE,
    Instructions,
    Tensors,
    is_wrapped,
    log,
    model_key,
    replaced,
    to_record,
    to_tensors,
)
from .uplink import check_budgets, check_plain, decode_update


@dataclass
class Traffic:
    """One round's bytes of array data, over all clients, and why replies were dropped, by node."""

    up: int = 0
    down: int = 0
    dropped: dict[int, str] = field(default_factory=dict)


class _Sent(NamedTuple):
    message: Message
    told: Instructions
    model: Tensors
    given: Tensors


def _array_bytes(message: Message) -> int:
    records = message.content.array_records.values() if message.has_content() else ()
    return sum(len(array.data) for record in records for array in record.values())


def _outgoing_key(content: RecordDict, arrays: ArrayRecord) -> str | None:
    records = content.array_records
    found = [key for key, record in records.items() if record is arrays] or list(records)
    return found[0] if len(found) == 1 else None


class CompressedStrategy(Strategy):
    """Has clients with `compression_mod` send their change from the round's model under `codec`.

    `strategy` gets each reply as a whole model that has been checked; a bad one is logged, and
    reaches it as an error. `downlink` is a codec for the model's way to the clients. Tensors that
    match a glob in `exact` are never approximated, and by default those are the `BUFFERS`. The
    other arguments are those of each client's `Encoder`. `traffic` has an entry for each round.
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
        if not isinstance(decay, float | Real) or not 0 <= decay <= 1:
            raise gw.InputError(f"decay must be from 0 to 1, not {decay!r}")
        if seed is not None and not (isinstance(seed, int | Integral) and 0 <= seed < 1 << 63):
            raise gw.InputError(f"seed must be None or an integer from 0 to 2^63, not {seed!r}")
        self.strategy, self.codec, self._downlink_codec = strategy, checked(codec), downlink
        self.traffic: dict[int, Traffic] = {}
        self._decay = float(decay) if error_feedback else 0.0
        self._seed = None if seed is None else int(seed)
        self._exact = ExactTensors(exact)
        self._downlink = None if downlink is None else Downlink(checked(downlink), self._seed)
        self._budgets_checked: Instructions | None = None
        self._sent: dict[int, _Sent] = {}

    def summary(self) -> None:
        log.info("\t├──> gradwire: %s up, %s down", self.codec, self._downlink_codec or "plain")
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
        replies, sent = self._receive(server_round, replies)
        contents, dropped = {}, {}
        for reply in replies:
            node = reply.metadata.src_node_id
            if node in sent and reply.has_content():
                try:
                    contents[node] = self._restored(reply.content, sent[node])
                except gw.GradwireError as error:
                    dropped[node] = str(error)
        if key := weight_key(self.strategy):
            dropped |= misfits(contents, key)
        self.traffic[server_round].dropped |= dropped
        for place, reply in enumerate(replies):
            node = reply.metadata.src_node_id
            if node in dropped:
                why = dropped[node]
                log.warning("Round %d: dropped the reply of node %d: %s", server_round, node, why)
                # As an error and not a gap, since privacy strategies must know who is missing.
                failure = Error(ErrorCode.UNKNOWN, f"dropped by gradwire: {why}")
                replies[place] = Message(failure, reply_to=sent[node].message)
            elif node in contents:
                reply.content = contents[node]
        return self.strategy.aggregate_train(server_round, replies)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        replies, _ = self._receive(server_round, replies)
        return self.strategy.aggregate_evaluate(server_round, replies)

    def _send(
        self, server_round: int, messages: list[Message], arrays: ArrayRecord, training: bool
    ) -> list[Message]:
        self._sent = {}
        # Messages usually share one record. Each is kept here, so that its id stays its own.
        plans: dict[int, tuple[ArrayRecord, tuple[Instructions, Tensors, Tensors] | None]] = {}
        for message in messages if training or self._downlink else ():
            content, node = message.content, message.metadata.dst_node_id
            if (key := _outgoing_key(content, arrays)) is None:
                continue
            if node in self._sent or NAME in content:
                raise gw.InputError(
                    f"a node takes one model at a time, in a message with no record named {NAME!r}"
                )
            record = content.array_records[key]
            if id(record) not in plans:
                plans[id(record)] = record, self._plan(record, record is arrays, training)
            if (plan := plans[id(record)][1]) is None:
                continue
            told = replace(plan[0], record=key)
            changes: dict[str, Any] = {NAME: told.to_record()}
            if self._downlink and told.exact_at is not None:
                changes[key] = self._downlink.record_for(node)
            message.content = replaced(content, changes)
            self._sent[node] = _Sent(message, told, *plan[1:])
        self.traffic.setdefault(server_round, Traffic()).down += sum(map(_array_bytes, messages))
        return messages

    def _plan(
        self, record: ArrayRecord, is_global: bool, training: bool
    ) -> tuple[Instructions, Tensors, Tensors] | None:
        """The instructions, the model, and the model as the client will have it."""
        model = given = to_tensors(record)
        # Boosted trees travel as bytes that grow each round, and there is nothing to compress.
        if not any(tensor.dtype.kind == "f" for tensor in model.values()):
            return None
        exact, told = self._exact.of(model), Instructions(record="")
        if training:
            told = self._uplink(model, exact)
        # The clients' common copy can follow only one model: a client's own is sent plain.
        if self._downlink and is_global:
            self._downlink.publish(model, exact)
            told, given = replace(told, exact_at=self._downlink.exact_at), self._downlink.given
        return told, model, given

    def _uplink(self, model: Tensors, exact: set[str]) -> Instructions:
        codecs: dict[str, int] = {}
        choices = []
        for name, tensor in model.items():
            # The server applies the rules, since a function cannot be sent to a client.
            form = tensor.shape, tensor.dtype
            codec = None if name in exact else gw.codec_for(self.codec, name, *form)
            if codec is None or codec.is_exact:
                choices.append(WHOLE)
            else:
                choices.append(codecs.setdefault(str(codec), len(codecs)))
        told = Instructions(
            record="", codecs=list(codecs), choices=choices, decay=self._decay, seed=self._seed
        )
        if told != self._budgets_checked:
            check_budgets(model, told)
            self._budgets_checked = told
        return told

    def _receive(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[list[Message], dict[int, _Sent]]:
        replies, sent, self._sent = list(replies), self._sent, {}
        self.traffic.setdefault(server_round, Traffic()).up += sum(map(_array_bytes, replies))
        for reply in replies:
            one = sent.get(reply.metadata.src_node_id)
            if self._downlink and one and one.told.exact_at is not None and reply.has_content():
                self._downlink.confirm(reply.metadata.src_node_id)
        return replies, sent

    @staticmethod
    def _restored(content: RecordDict, sent: _Sent) -> RecordDict:
        if (key := model_key(content, sent.told.record)) is None:
            raise gw.MismatchError(f"the reply has no model under the key {sent.told.record!r}")
        record = content.array_records[key]
        if not is_wrapped(record):
            tensors = check_plain(to_tensors(record), sent.model, sent.given)
        elif list(record) == [NAME]:
            tensors = decode_update(record[NAME].data, sent.model, sent.given, sent.told)
        else:
            raise gw.MismatchError("the reply's model is not one gradwire message")
        return replaced(content, {key: to_record(tensors)})
