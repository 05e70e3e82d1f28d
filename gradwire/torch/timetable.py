"""`Timetable`: which of a DiLoCo's parameters are exchanged at which step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gradwire as gw

from .rank_state import require_count

# At half a bit a value this is 2 KiB, which a message's framing does not swamp.
_LEAST_PART_VALUES = 1 << 15


def cut_into_parts(
    sizes: Mapping[str, int], sync_every: int, overlap: int, parts: int | None
) -> list[list[str]]:
    """At most `parts` groups with about equally many values. One exchange is under way at a time,
    so there are no more than fit in the interval."""
    require_count("overlap", overlap, 0)
    if overlap > sync_every:
        raise gw.InputError(f"overlap must be at most sync_every, {sync_every}, not {overlap}")
    most, total = sync_every // max(overlap, 1), sum(sizes.values())
    if parts is None:
        parts = max(min(most, total // _LEAST_PART_VALUES), 1) if overlap else 1
    require_count("parts", parts, 1)
    if parts > most:
        raise gw.InputError(f"parts must be at most {most}, to fit between exchanges, not {parts}")
    while True:
        loads, owners = [0] * parts, {}
        for key in sorted(sizes, key=lambda key: -sizes[key]):
            owners[key] = lightest = loads.index(min(loads))
            loads[lightest] += sizes[key]
        # A few leftover biases would get a budget too small for their own headers.
        if parts == 1 or 4 * parts * min(loads) > total:
            return [[key for key in sizes if owners[key] == part] for part in range(parts)]
        parts -= 1


@dataclass
class Timetable:
    """The parts take their turns evenly through each interval, the last at its end.

    `moved` says of each whether a step has been taken since its movement was last measured.
    """

    moved: list[bool]
    local_steps: int = 0
    next_part: int = 0

    def count_step(self) -> None:
        self.local_steps, self.moved = self.local_steps + 1, [True] * len(self.moved)

    def due(self, sync_every: int) -> int | None:
        is_due = self.local_steps * len(self.moved) >= (self.next_part + 1) * sync_every
        return self.next_part if is_due else None

    def take_turn(self) -> None:
        self.moved[self.next_part] = False
        self.next_part += 1
        if self.next_part == len(self.moved):
            self.start_afresh()

    def miss_turn(self) -> None:
        """The part's movement waits for its next."""
        part = self.next_part
        self.take_turn()
        self.moved[part] = True

    def start_afresh(self) -> None:
        self.local_steps = self.next_part = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "local_steps": self.local_steps,
            "next_part": self.next_part,
            "moved": self.moved[:],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The first release knew one part, and saved only `local_steps`."""
        steps, part = state["local_steps"], state.get("next_part", 0)
        require_count("local_steps", steps, 0)
        moved = [bool(one) for one in state.get("moved", [steps])]
        if len(moved) != len(self.moved) or part not in range(len(moved)):
            raise ValueError("it has other parts")
        self.local_steps, self.next_part, self.moved = steps, part, moved
