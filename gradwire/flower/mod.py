"""The client's side."""

import copy
from collections.abc import Callable

from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode

import gradwire as gw

from . import state
from .downlink import receive
from .protocol import (
    FIT_CONFIG,
    FIT_MODEL,
    NAME,
    Instructions,
    log,
    model_key,
    replaced,
    to_record,
    to_tensors,
    wrap,
)
from .uplink import encode_update

_SECAGG = "secaggplus_configs"
# Records that only Flower's older API sends, when the server has not asked for compression.
_UNSUPPORTED = {
    _SECAGG: "SecAgg+, whose masked updates cannot be compressed",
    FIT_MODEL: "NumPyClient or Client, unless the server uses CompressedLegacyStrategy",
}


def compression_mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """Compresses as the server's wrapper asks, and does nothing for a server that has none.

    List it first, so that the other mods see ordinary arrays. Its state is in `context.state`.
    """
    state.enter_run(context)
    if not message.has_content() or not _is_instructed(message.content):
        _warn_if_unsupported(message, context)
        return call_next(message, context)
    try:
        instructions, content = _take_instructions(message.content)
        record = message.content.array_records[instructions.record]
        if instructions.exact_at is None:
            # The client's function may train in the record that it receives.
            client_model, record = to_tensors(record), ArrayRecord(dict(record))
        else:
            client_model = receive(record, instructions.exact_at, context)
            record = to_record(client_model)
    except gw.GradwireError as error:
        return _refusal(message, error)
    # The caller's message stays as it came, so that it can be tried again.
    plain = copy.copy(message)
    plain.content = replaced(content, {instructions.record: record})
    reply = call_next(plain, context)
    if instructions.choices is None or reply.has_error():
        return reply
    if (key := model_key(reply.content, instructions.record)) is not None:
        try:
            trained = to_tensors(reply.content.array_records[key])
            request = f"{message.metadata.message_id} {message.metadata.created_at!r}"
            data = encode_update(client_model, trained, instructions, context, request)
        except gw.GradwireError as error:
            return _refusal(message, error)
        reply.content = replaced(reply.content, {key: wrap({NAME: data})})
    return reply


def _is_instructed(content: RecordDict) -> bool:
    configs = content.config_records
    # SecAgg+ masks the arrays that `fit` returns, and no strategy sees them one by one.
    return NAME in configs or (NAME in configs.get(FIT_CONFIG, {}) and _SECAGG not in configs)


def _take_instructions(content: RecordDict) -> tuple[Instructions, RecordDict]:
    """The instructions, and the content without them."""
    configs = content.config_records
    if NAME in configs:
        return Instructions.from_record(configs[NAME]), replaced(content, {NAME: None})
    config = dict(configs[FIT_CONFIG])
    instructions = Instructions.from_bytes(config.pop(NAME))
    return instructions, replaced(content, {FIT_CONFIG: ConfigRecord(config)})


def _warn_if_unsupported(message: Message, context: Context) -> None:
    keys = list(message.content) if message.has_content() else []
    found = [why for key, why in _UNSUPPORTED.items() if key in keys]
    # Each message may get a process of its own, so only the context can remember.
    if found and not state.fields(context).get("warned"):
        log.warning("gradwire's compression_mod does nothing with %s", found[0])
        state.update(context, warned=True)


def _refusal(message: Message, error: gw.GradwireError) -> Message:
    reason = f"compression_mod: {error}"
    return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=message)
