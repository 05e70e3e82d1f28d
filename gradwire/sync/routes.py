"""The cheapest way to the newest revision, and which revisions a store keeps."""

from collections.abc import Container, Sequence
from dataclasses import replace

from .manifest import PATCH, SNAPSHOT, Entry, Step

# Each step, with its bytes.
Route = dict[Step, int]


def cheapest(
    chain: Sequence[Entry], start: str | None, unusable: Container[Step] = ()
) -> Route | None:
    """From the revision with the id `start`, if it is in the chain, or else from a snapshot."""
    routes: list[list[tuple[Step, int]]] = []
    patches: list[tuple[Step, int]] = []
    for at, entry in reversed(list(enumerate(chain))):
        if entry.id == start:
            # First, so that it wins a draw.
            routes.insert(0, patches)
        if entry.snapshot is not None and (step := Step(SNAPSHOT, entry.id)) not in unusable:
            routes.append([(step, entry.snapshot), *patches])
        step = Step(PATCH, entry.id, chain[at - 1].id, entry.base)
        if not at or entry.patch is None or step in unusable:
            break
        patches = [(step, entry.patch), *patches]
    return dict(min(routes, key=lambda route: sum(size for _, size in route))) if routes else None


def has_snapshot(route: Route) -> bool:
    return any(step.kind == SNAPSHOT for step in route)


def since_snapshot(chain: Sequence[Entry]) -> Sequence[Entry]:
    """The last entry that has a snapshot, and those after it."""
    places = [at for at, entry in enumerate(chain) if entry.snapshot is not None]
    return chain[places[-1] :] if places else ()


def snapshot_is_due(chain: Sequence[Entry], patch: int, every: int) -> bool:
    """Whether the patches since the last snapshot, and one more, are too many or cost more."""
    entries = since_snapshot(chain)
    patches = patch + sum(entry.patch or 0 for entry in entries[1:])
    return not entries or len(entries) >= every or patches > (entries[0].snapshot or 0)


def pruned(history: Sequence[Entry], keep: int) -> tuple[Entry, ...]:
    """The last `keep` snapshots and all since. An entry with no files names where they begin."""
    first = [at for at, entry in enumerate(history) if entry.snapshot is not None][-keep:][0]
    if history[first].patch is None:
        return tuple(history[first:])
    return (replace(history[first - 1], snapshot=None, patch=None), *history[first:])
