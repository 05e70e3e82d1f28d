"""Turn a message back into a file of tensors."""

import argparse
from typing import Any

import gradwire as gw

from .. import options
from ..failures import Exit, Failure, blaming
from ..files import File, Output, mapped, open_input
from ..formats.checkpoint import Array, Checkpoint, Form
from ..formats.choosing import WRITERS, format_for, open_base
from ..messages import base_for, limits_for, metadata_of, one_message
from ..progress import Progress
from ..salvaging import is_damaged, salvage
from ..text import counted, say, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN.gw", help=options.MESSAGE_HELP)
    options.add_output(parser)
    parser.add_argument(
        "--format",
        choices=WRITERS,
        help="default: by OUT's suffix; on a pipe, npy for a lone array and else safetensors",
    )
    options.add_base(parser)
    parser.add_argument(
        "--salvage", action="store_true", help="write the tensors that survive in a damaged message"
    )
    parser.add_argument(
        "--partial",
        action="store_true",
        help="with --salvage, also write damaged tensors, with zeros for the values that are lost",
    )
    options.add_limits(parser)
    options.add_threads(parser)
    options.add_quiet(parser)


def run(given: argparse.Namespace) -> Exit:
    if given.partial and not given.salvage:
        raise Failure("--partial needs --salvage")
    options.check_one_pipe(given.input, given.base)
    output = Output(given.output, given.force, keep=[given.input])
    kind = given.format or (None if given.output == "-" else format_for(given.output))
    with (
        Progress("decoding", quiet=given.quiet) as progress,
        open_input(given.input) as file,
        open_base(given.base, given.no_limits) as held,
        blaming(given.input),
        one_message(file),
    ):
        base, limits = base_for(file, held), limits_for(file, given.no_limits)
        if given.salvage and is_damaged(mapped(file), base, limits):
            tensors, code = salvage(mapped(file), base, limits, given.partial)
            if code != Exit.DONE:
                # A base may be updated in place, but not by a part of the update.
                output.check_spares([given.base])
        else:
            tensors, code = _streamed(file, base, limits, given.threads, progress), Exit.DONE
        kind = kind or ("npy" if tensors.structure == "tensor" else "safetensors")
        with output.open(seekable=True) as target:
            WRITERS[kind](target, tensors)
    if not given.quiet:
        say(f"{output.label}: {counted(len(tensors), 'tensor')}, {size(tensors.nbytes)}")
        if kind != "torch" and "torch" in tensors.metadata:
            say("note: only a .pt output has the checkpoint's nesting, types and other values")
    return code


def _streamed(
    file: File, base: Any, limits: gw.Limits, threads: int | None, progress: Progress
) -> Checkpoint:
    """Its tensors can be taken once each, in order. Every checksum is checked before the first."""
    info = gw.inspect(mapped(file), limits=limits)
    if base is not None and not info.base_digest:
        say("note: the message is not a difference, so --base is not used")
    forms = {
        str(number) if tensor.name is None else tensor.name: Form.named(tensor.dtype, tensor.shape)
        for number, tensor in enumerate(info.tensors)
    }
    progress.total = sum(form.nbytes for form in forms.values())
    # An output is laid out from these sizes before any tensor is decoded.
    if progress.total > limits.max_bytes:
        raise limits.exceeded("max_bytes", progress.total)
    reader = gw.Reader(file, base=base, limits=limits, threads=threads)

    def fetch(name: str) -> Array:
        key, array = next(reader)
        assert str(key) == name, "a writer took tensors out of order"
        progress.done += array.nbytes
        return array  # type: ignore[no-any-return]

    return Checkpoint(forms, fetch, info.structure, metadata_of(info) or {})
