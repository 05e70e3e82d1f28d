"""What a client keeps in `context.state`, and how much that may be.

Flower hands the state of one run to the next run of its series. Residuals and the copy of the model
mean nothing there, so they are marked with their run, and dropped when another begins.
"""

from typing import Any

from flwr.app import ConfigRecord, Context

import gradwire as gw

from .protocol import NAME

# An ArrayRecord: the downlink's copy of the model.
COPY = f"{NAME}.copy"
# A ConfigRecord: the encoder's state, and every other field.
_FIELDS = f"{NAME}.feedback"
# Between two messages Flower moves a context as one protobuf message, which can be no longer.
MAX_BYTES = (1 << 31) - 1


def enter_run(context: Context) -> None:
    """Version 0.1.0 did not mark its state, so unmarked state is taken to be this run's."""
    # As text, since a run's id may not fit a ConfigRecord's integers.
    run = str(context.run_id)
    if fields(context).get("run", run) != run:
        for key in (_FIELDS, COPY):
            context.state.pop(key, None)


def fields(context: Context) -> dict[str, Any]:
    return dict(context.state.config_records.get(_FIELDS, {}))


def update(context: Context, **changes: Any) -> None:
    context.state[_FIELDS] = ConfigRecord(fields(context) | changes | {"run": str(context.run_id)})


def copy_bytes(context: Context) -> int:
    return sum(len(array.data) for array in context.state.array_records.get(COPY, {}).values())


def check_size(feedback: int, copy: int) -> None:
    if feedback + copy > MAX_BYTES:
        raise gw.InputError(
            f"a client would keep {feedback:,} bytes of error feedback and {copy:,} for the "
            f"downlink in context.state, but Flower's limit on a context is {MAX_BYTES:,} bytes "
            "(2 GiB): pass error_feedback=False or downlink=None, or list more tensors in exact"
        )
