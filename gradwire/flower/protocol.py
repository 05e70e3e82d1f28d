"""What the strategy and the mod put into Flower's messages.

The server adds one ConfigRecord, which tells the mod all that it has to do. A gradwire message
travels as the data of an Array with a serialization type of its own, in the place of the model.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import msgpack
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

import gradwire as gw

Tensor: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Tensors: TypeAlias = dict[str, Tensor]

# The key of the instructions, and the serialization type.
NAME = "gradwire"
VERSION = 1
# The records in which Flower carries the arguments of a NumPyClient's `fit`.
FIT_MODEL, FIT_CONFIG = "fitins.parameters", "fitins.config"
# Among `Instructions.choices`: a tensor that is sent as it is, and not as a change.
WHOLE = -1
# As `Instructions.decay`: drop the feedback that is held, and keep the next. A client of version
# 0.1.0 would fail on a new field, but scaling its residuals by this has the same effect.
FORGET = math.ulp(0.0)

# Under Flower's logger, so that it reaches `flwr log`.
log = logging.getLogger("flwr.gradwire")


@dataclass(frozen=True, kw_only=True)
class Instructions:
    """What the server asks of a client's mod, with each message.

    `record` is the key of the model. `choices` gives each of its tensors one of `codecs`.
    Tensors with the same choice share a budget, so `codecs` may list one text twice.
    With no choices, the reply is left alone. `exact_at` is set if the model comes compressed, and
    lists the places in it of the tensors that are not part of the client's copy.
    """

    record: str = ""
    codecs: list[str] | None = None
    choices: list[int] | None = None
    decay: float | None = None
    seed: int | None = None
    exact_at: list[int] | None = None

    def to_record(self) -> ConfigRecord:
        fields = {key: value for key, value in asdict(self).items() if value is not None}
        return ConfigRecord({"version": VERSION, **fields})

    def to_bytes(self) -> bytes:
        """For a NumPyClient's config, which holds only scalars."""
        return bytes(msgpack.packb(dict(self.to_record())))

    @classmethod
    def from_bytes(cls, data: object) -> Self:
        try:
            record = ConfigRecord(msgpack.unpackb(data))
        except (AttributeError, TypeError, ValueError):
            raise gw.InputError(f"the key {NAME!r} of a config is reserved for gradwire") from None
        return cls.from_record(record)

    @classmethod
    def from_record(cls, record: ConfigRecord) -> Self:
        fields: dict[str, Any] = dict(record)
        if (version := fields.pop("version", None)) != VERSION:
            raise gw.UnsupportedError(
                f"the server speaks version {version!r} of gradwire.flower, and this client "
                f"{VERSION}: install the same gradwire on both"
            )
        return cls(**fields)


class Plan(NamedTuple):
    """`client_model` is `model` as the client has it: the same, unless the downlink is lossy."""

    instructions: Instructions
    model: Tensors
    client_model: Tensors


def wrap(messages: Mapping[str, bytes]) -> ArrayRecord:
    return ArrayRecord(
        {key: Array("uint8", (len(data),), NAME, data) for key, data in messages.items()}
    )


def to_tensors(record: ArrayRecord) -> Tensors:
    tensors = {}
    for name, array in record.items():
        try:
            tensors[name] = array.numpy()
            if not isinstance(tensors[name], np.ndarray):
                raise TypeError("it is an archive")
        except Exception as error:  # A stranger's bytes fail numpy.load in many ways.
            raise gw.InputError(f"not a NumPy array: {error!r:.200}").at(name) from None
    return tensors


def to_record(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(tensor)) for name, tensor in tensors.items()})


def model_key(content: RecordDict, sent_as: str) -> str | None:
    """Of the model in a reply: the key that it was sent under, or else the only candidate."""
    keys = list(content.array_records)
    return sent_as if sent_as in keys else keys[0] if len(keys) == 1 else None


def replaced(content: RecordDict, changes: Mapping[str, Any]) -> RecordDict:
    """A new RecordDict, since messages share theirs. A change to None removes the key."""
    records = {**content, **changes}
    return RecordDict({key: record for key, record in records.items() if record is not None})
