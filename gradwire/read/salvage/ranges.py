"""Which positions of a tensor keep their final value when some of its segments are lost."""

from ...format.header import ADD, Header

# A layer, and a position in it. Segments come in this order, so a loss lies between two of them.
Place = tuple[int, int]


def _affected(header: Header, after: Place, before: Place) -> list[tuple[int, int]]:
    """The ranges that segments between two places could have changed."""
    affected = []
    for layer in range(after[0], before[0] + 1):
        start = after[1] if layer == after[0] else 0
        stop = before[1] if layer == before[0] else header.size
        if start < stop:
            # A transform spreads each value of the sum over other positions.
            spread = header.transform and header.kinds[layer] == ADD
            affected.append((0, header.size) if spread else (start, stop))
    return affected


def proven_ranges(header: Header, losses: list[tuple[Place, Place]]) -> tuple[range, ...]:
    """The flat positions that no lost segment could have reached, as ascending ranges."""
    proven, at = [], 0
    affected = sorted(part for loss in losses for part in _affected(header, *loss))
    for start, stop in [*affected, (header.size, header.size)]:
        if at < start:
            proven.append(range(at, start))
        at = max(at, stop)
    return tuple(proven)
