"""Build gradwire messages field by field, from spec/format.md and the standard library alone.

Builders take and give bytes, and check nothing that they can write, so they make invalid messages
as readily as valid ones. A field that follows from the others is worked out unless it is given.

    values = blocks.raw(ids.FLOAT32, fields.reals([1.0, 2.0]))
    body = tensors.tensor(ids.FLOAT32, [2], [ids.REPLACE], tensors.segment(values))
    data = records.message([(ids.TENSOR, body)])
"""

from . import blocks, checks, exponent, fields, ids, rans, records, seeded, streams, tensors
from .repairing import repair

__all__ = [
    "blocks",
    "checks",
    "exponent",
    "fields",
    "ids",
    "rans",
    "records",
    "repair",
    "seeded",
    "streams",
    "tensors",
]
