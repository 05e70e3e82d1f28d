"""Make the checks of a mutant's parts right again, so that a changed patch can still be valid."""

from unittest import mock

from spec.reference import answer
from spec.vectors.run import request

from .bases import MOST_BYTES, case_for, made_up_elements, seed_base
from .forge import checks, ids
from .forge.fields import unsigned
from .forge.reading import declarations, split
from .forge.records import Record
from .forge.repairing import rechain


def recheck(message: bytes) -> bytes:
    """The checks come to fit the base that `case_for` gives, as far as the message can be read."""
    chain = split(message)
    tensors = declarations(chain)
    if not any(tensor.base_checks for tensor in tensors):
        return message
    if seed_base(message) is None:
        for tensor in tensors:
            held = tensor.base_checks and made_up_elements(tensor.dtype, tensor.shape)
            if held and not tensor.tied:
                found = checks.of_parts(held, ids.ELEMENT_BYTES[tensor.dtype], tensor.part_order)
                _overwrite(chain, tensor.record, tensor.checks_at, found)
        message = rechain(message[:6], chain)
    patches = [tensor for tensor in tensors if tensor.patch]
    for tensor, result in zip(patches, _results(message) if patches else (), strict=False):
        if not tensor.tied:
            found = checks.of_parts(result, ids.ELEMENT_BYTES[tensor.dtype], tensor.part_order)
            _overwrite(chain, tensor.record, tensor.checks_at + len(tensor.base_checks), found)
    return rechain(message[:6], chain)


def _overwrite(chain: list[Record], record: int, at: int, values: list[int]) -> None:
    kind, body = chain[record]
    chain[record] = kind, body[:at] + unsigned(values, 4) + body[at + 4 * len(values) :]


def _results(message: bytes) -> list[bytes]:
    """The elements of each patch that the reference finishes, if any result check will do."""
    blind = mock.patch("spec.reference.build.part_checks", return_value=mock.ANY)
    case = case_for(message)._replace(limits={"max_bytes": 2 * MOST_BYTES})
    with blind as part_checks:
        answer(request(*case))
    return [call.args[0] for call in part_checks.call_args_list]
