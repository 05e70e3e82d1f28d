"""The client's side."""

from collections.abc import Callable

from flwr.app import Context, Error, Message
from flwr.common.constant import ErrorCode

import gradwire as gw

from .downlink import receive
from .protocol import NAME, Instructions, model_key, replaced, to_record, to_tensors, wrap
from .uplink import encode_update


def compression_mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """Compresses as the server's `CompressedStrategy` asks, and does nothing for any other server.

    List it first, so that the other mods see ordinary arrays. Its state is in `context.state`.
    """
    if not message.has_content() or NAME not in message.content.config_records:
        return call_next(message, context)
    try:
        told = Instructions.from_record(message.content.config_records[NAME])
        record = message.content.array_records[told.record]
        if told.exact_at is None:
            # Read now, since the client's function may train in the record that it is given.
            given = to_tensors(record)
        else:
            given = receive(record, told.exact_at, context)
            record = to_record(given)
    except gw.GradwireError as error:
        return _refusal(message, error)
    message.content = replaced(message.content, {NAME: None, told.record: record})
    reply = call_next(message, context)
    if told.choices is None or reply.has_error():
        return reply
    if (key := model_key(reply.content, told.record)) is not None:
        try:
            trained = to_tensors(reply.content.array_records[key])
            data = encode_update(given, trained, told, context)
        except gw.GradwireError as error:
            return _refusal(message, error)
        reply.content = replaced(reply.content, {key: wrap({NAME: data})})
    return reply


def _refusal(message: Message, error: gw.GradwireError) -> Message:
    reason = f"compression_mod: {error}"
    return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=message)
