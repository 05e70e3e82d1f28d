"""`Standing`: what an island tells the others of its quorum, before they exchange anything.

torchft compares only how many rounds each has committed. Two islands can have as many and yet
different weights, or be at different places in the timetable, so they compare these too.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

from .agreement import fingerprint

Call = Literal["join", "step", "sync"]


@dataclass
class Standing:
    """`settings` and `weights` are fingerprints. `rounds` and `batches` are the manager's counts.
    An island that has just `recovered` or has `diverged` has no movement to send."""

    call: Call
    settings: dict[str, int]
    weights: int
    rounds: int
    batches: int
    steps: int
    timetable: dict[str, Any]
    buffers_changed: bool
    recovered: bool
    diverged: bool

    @property
    def sends(self) -> bool:
        return not (self.call == "join" or self.recovered or self.diverged)

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, data: bytes | memoryview) -> Self:
        return cls(**json.loads(bytes(data)))


def of_island(ranks: Sequence[Standing]) -> Standing:
    """One for all its ranks, so that every shard of every island comes to the same decision."""
    last = min(ranks, key=lambda one: one.rounds)
    return replace(
        last,
        settings={
            topic: fingerprint({topic: [one.settings[topic] for one in ranks]})
            for topic in last.settings
        },
        weights=fingerprint({"shards": [one.weights for one in ranks]}),
        buffers_changed=any(one.buffers_changed for one in ranks),
        recovered=any(one.recovered for one in ranks),
        diverged=any(one.diverged for one in ranks),
    )


def furthest(islands: Sequence[Standing]) -> Standing:
    """The one whose weights and place the others take."""
    return max(islands, key=lambda one: (one.rounds, not one.recovered, one.steps, one.batches))
