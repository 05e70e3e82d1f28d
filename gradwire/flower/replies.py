"""The parts of a reply beside its model. One odd reply among them ends a run of FedAvg."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from flwr.app import RecordDict


def weight_key(strategy: Any) -> str | None:
    """Flower's strategies name it `weighted_by_key`, and its wrappers hold theirs as `strategy`."""
    while strategy is not None and not hasattr(strategy, "weighted_by_key"):
        strategy = getattr(strategy, "strategy", None)
    return getattr(strategy, "weighted_by_key", None)


def incompatible_replies(contents: Mapping[int, RecordDict], key: str) -> dict[int, str]:
    """Why each reply that cannot be averaged with the others cannot, by node."""
    found = {node: why for node, one in contents.items() if (why := _bad_weight(one, key))}
    layouts = {node: _layout(one) for node, one in contents.items() if node not in found}
    counts = Counter(layouts.values())
    usual = max(counts, key=counts.__getitem__, default=None)
    why = "its records or metrics are not those of the other replies"
    found |= {node: why for node, layout in layouts.items() if layout != usual}
    left = [node for node in contents if node not in found]
    if not any(_weight(contents[node], key) for node in left):
        found |= dict.fromkeys(left, f"{key!r} is 0 in every reply, so there is no mean")
    return found


def _weight(content: RecordDict, key: str) -> object:
    return next(iter(content.metric_records.values())).get(key)


def _bad_weight(content: RecordDict, key: str) -> str | None:
    if len(content.metric_records) != 1:
        return f"it has {len(content.metric_records)} MetricRecords, not one"
    weight = _weight(content, key)
    if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        return f"its {key!r} is {weight!r:.40}, not a finite number of at least 0"
    return None


def _layout(content: RecordDict) -> Hashable:
    ((key, metrics),) = content.metric_records.items()
    lengths = ((name, len(v) if isinstance(v, list) else None) for name, v in metrics.items())
    return frozenset(content.array_records), key, frozenset(lengths)
