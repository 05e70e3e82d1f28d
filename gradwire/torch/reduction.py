"""One step's reduction, by either strategy.

`gather`: every rank sends its message to every other, and all add them up.

`sharded`: each rank owns a shard. The others send it their messages for that shard; it adds them to
its own exact values, encodes the result and sends that to all. A rank therefore encodes each piece
exactly once a step, so one `Encoder` holds the residuals of both stages.

Either way every rank computes its result from the same bytes, and no residual changes until
`commit`.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

from torch import Tensor

import gradwire as gw

from .link import Link
from .rules import rules_for
from .shards import Shards, place, whole_pieces

# Gathering sends (ranks - 1) messages and sharding under two, but sharding compresses twice and
# in smaller pieces. Up to here the better result is worth at most twice the bytes.
_GATHER_UP_TO = 4

_EXACT = gw.Rule(gw.Codec.parse("lossless"), "")

# Empty ones, by their tensors' names and dtypes.
Accumulators = dict[tuple[object, ...], gw.Accumulator]


def choose_strategy(strategy: str, ranks: int) -> str:
    if strategy not in ("auto", "gather", "sharded"):
        raise gw.InputError(f"strategy must be 'auto', 'gather' or 'sharded', not {strategy!r}")
    if strategy == "auto":
        return "gather" if ranks <= _GATHER_UP_TO else "sharded"
    return strategy


class Reduction:
    """The exchanges of one step.

    Rules are matched against `originals`, by name on the wire, and `labels` gives the user's name
    for each. With `partial`, a rank may leave tensors out, which count as zeros. A caller whose
    tensors never change shape or device may keep `accumulators` from step to step. The tensors
    named in `exact` travel losslessly, whatever the rules say. An `owner_encoder` takes over the
    second stage of a sharded reduction, and `sent` has the messages of the first.
    """

    def __init__(
        self,
        link: Link,
        encoder: gw.Encoder,
        originals: Mapping[str, Tensor],
        checked_globs: set[tuple[str, ...]],
        labels: Mapping[str, str] | None = None,
        partial: bool = False,
        average: bool = True,
        accumulators: Accumulators | None = None,
        exact: Collection[str] = (),
        owner_encoder: gw.Encoder | None = None,
    ) -> None:
        self.link, self._encoder, self.partial = link, encoder, partial
        self._originals, self._checked_globs = originals, checked_globs
        self._labels = labels or {name: name for name in originals}
        self._weight = 1 / link.senders if average else 1.0
        self._accumulators = {} if accumulators is None else accumulators
        self._exact, self.encoders = exact, [encoder, *filter(None, [owner_encoder])]
        self._prepared: list[list[gw.Pending]] = [[] for _ in self.encoders]
        self.sent: list[bytes] = []

    def reduce(
        self, tensors: Mapping[str, Tensor], shards: Shards | None, absent: Collection[str] = ()
    ) -> dict[str, Tensor]:
        """The results, in float32 or wider, of the tensors that any rank sent.

        Without `shards` it gathers. The results cannot be trusted until `Link.agree` has returned.
        """
        if shards:
            return self._sharded(tensors, shards, absent)
        link, message = self.link, b""
        names = {name: name for name in tensors}
        with link.guard():
            present = {name: tensor for name, tensor in tensors.items() if name not in absent}
            message = self._encode(present, names)
        arrived = link.gather(message)
        with link.guard():
            return self._add(arrived, tensors, names, self._weight)
        return {}

    def check_codec(self, tensors: Mapping[str, Tensor], shards: Shards | None) -> None:
        """Raises now what the codec would raise for any values, such as a `BudgetError`."""
        for shard in shards or [whole_pieces({name: t.shape for name, t in tensors.items()})]:
            names = {key: piece.name for key, piece in shard.items()}
            like = {key: piece.of(tensors[piece.name]) for key, piece in shard.items()}
            with self._user_names(names):
                gw.check_codec(self._codec(like, names), like)

    def send_exactly(self, names: Iterable[str]) -> None:
        self._rules.update({self._labels[name]: _EXACT for name in names})

    def commit(self) -> None:
        for encoder, prepared in zip(self.encoders, self._prepared, strict=True):
            encoder.commit(*prepared)

    def encode(self, tensors: Mapping[str, Tensor]) -> bytes:
        """This rank's message for a gather."""
        return self._encode(tensors, {name: name for name in tensors})

    def _sharded(
        self, tensors: Mapping[str, Tensor], shards: Shards, absent: Collection[str]
    ) -> dict[str, Tensor]:
        link, outgoing, message = self.link, [b""] * self.link.size, b""
        with link.guard():
            names = {key: piece.name for shard in shards for key, piece in shard.items()}
            views = [
                {key: piece.of(tensors[piece.name]) for key, piece in shard.items()}
                for shard in shards
            ]
            present = [
                {key: view for key, view in shard.items() if names[key] not in absent}
                for shard in views
            ]
            for owner, parts in enumerate(present):
                if owner != link.rank:
                    outgoing[owner] = self._encode(parts, names)
        self.sent, arrived = outgoing, link.exchange(outgoing)
        with link.guard():
            own = views[link.rank]
            del arrived[link.rank]
            sums = self._add(arrived, own, names, self._weight, present[link.rank])
            narrowed = {key: sums[key].to(view.dtype) for key, view in own.items() if key in sums}
            message = self._encode(narrowed, names, stage=-1)
        arrived = link.gather(message)
        results: dict[str, Tensor] = {}
        with link.guard():
            for shard_message, shard, like in zip(arrived, shards, views, strict=True):
                for key, values in self._add([shard_message], like, names, 1.0).items():
                    place(values, shard[key], tensors[names[key]].shape, results)
        return results

    def _encode(
        self, parts: Mapping[str, Tensor], names: Mapping[str, str], stage: int = 0
    ) -> bytes:
        if not parts:
            return b""
        with self._user_names(names):
            codec = self._codec(parts, names)
            self._prepared[stage].append(self.encoders[stage].prepare(parts, codec=codec))
        return self._prepared[stage][-1].data

    @cached_property
    def _rules(self) -> dict[str, gw.Rule]:
        """Found on first use, under the link's guard, since a schedule may raise."""
        named = {self._labels[key]: one for key, one in self._originals.items()}
        exact = dict.fromkeys((self._labels[key] for key in self._exact), _EXACT)
        return rules_for(self._encoder.rules, named, self._checked_globs) | exact

    def _codec(self, keys: Iterable[str], names: Mapping[str, str]) -> gw.CodecLike:
        """Rules are about the user's tensors, and the encoder sees only wire names and pieces."""
        found = {key: self._rules[self._labels[names[key]]] for key in keys}
        first = next(iter(found.values()), None)
        if first and all(rule is first for rule in found.values()):
            # Under a function, all tensors would be read before the first is encoded.
            return first
        return lambda name, shape, dtype: found[name]

    def _add(
        self,
        messages: Iterable[memoryview],
        like: Mapping[str, Tensor],
        names: Mapping[str, str],
        weight: float,
        exact: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        threads, forms = self._encoder.threads, (*like, *[one.dtype for one in like.values()])
        # NaN must reach every rank's result, so that all of them skip the step.
        total = self._accumulators.pop(forms, None) or gw.Accumulator(
            like, threads=threads, partial=self.partial, nonfinite="keep", on_device=True
        )
        with self._user_names(names):
            # Weighting before adding keeps a mean of finite values finite.
            if exact:
                total.add_tensors(exact, weight)
            for message in messages:
                if message:
                    total.add(message, weight)
                elif like and not self.partial:
                    raise gw.MismatchError("a rank sent no tensors").at(next(iter(like)))
        sums: dict[str, Tensor] = total.sum(reset=True)
        # Only now, since after a failure it may hold part of a sum.
        self._accumulators[forms] = total
        return sums

    @contextmanager
    def _user_names(self, names: Mapping[str, str]) -> Iterator[None]:
        """Makes an error name the user's tensor, and not its piece on the wire."""
        try:
            yield
        except gw.GradwireError as error:
            if isinstance(error.tensor, str) and error.tensor in names:
                error.tensor = self._labels[names[error.tensor]]
            raise
