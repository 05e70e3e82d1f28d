"""`Encoder`: a series of messages with error feedback.

A message is prepared against the committed state and changes none of it; committing swaps a new
state in, by one assignment. So a step that fails, is interrupted or is dropped leaves no trace.
"""

import math
from _thread import RLock
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from ..._kernels import ieee, native
from ...errors import InputError
from ...format.header import Header
from ...format.segment import Segment
from ...methods.codec import Codec
from ...methods.context import Context, Entries
from ...methods.rules import CodecLike, Rules, warn_unused
from ...methods.schedules import is_schedule
from ...tensors.arrays import Source
from ...tensors.dtypes import narrow, widen
from ...tensors.sparse import Sparse
from ...tensors.statistics import energy_of
from ...tensors.structure import Key, unpack
from ...threads import thread_count
from ..message import Composer, checked_seed, keeps_nonfinite
from ..sinks import MemorySink
from .residual import Residual, carry, covering, subtract_sent
from .state import EncoderState, Stats, Totals, new_epoch


@dataclass(eq=False)
class Pending:
    """A message whose effect on its `Encoder` waits for `commit`.

    `finite` is false if a tensor that has feedback held NaN or infinity; then committing advances
    the step, and changes no residual.
    """

    data: bytes = field(repr=False)
    finite: bool
    _epoch: bytes = field(repr=False)
    _totals: Totals = field(repr=False)
    _residuals: dict[Key, Residual] = field(repr=False)
    _warm: dict[Key, dict[str, Any]] = field(repr=False)
    # Each glob of its rules, and whether a tensor fell to it.
    _globs: dict[str, bool] = field(repr=False)


class _Lock(RLock):  # type: ignore[misc]
    """A re-entrant lock whose copy is a new lock. It is entered and left in C, where no
    KeyboardInterrupt can come between the two halves of either."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lock, ()


class Encoder:
    """Encodes one step's tensors after another, adding to each what earlier messages lost of it.

    With residual e and input g, a message holds C(x) for x = decay * e + g, and e becomes x less
    what that decodes to. `codec` is anything `encode` takes, or a function of the step that gives
    such a thing. Every message decodes alone. Calls from several threads take turns.
    """

    def __init__(
        self,
        codec: CodecLike | Callable[[int], CodecLike],
        *,
        error_feedback: bool = True,
        decay: float = 1.0,
        seed: int | None = None,
        nonfinite: str = "raise",
        threads: int | None = None,
    ) -> None:
        if not isinstance(decay, float | Real) or not 0 <= decay <= 1:
            raise InputError(f"decay must be from 0 to 1, not {decay!r}")
        keeps_nonfinite(nonfinite)
        thread_count(threads)
        self.error_feedback, self.decay = bool(error_feedback), float(decay)
        self.nonfinite, self.threads = nonfinite, threads
        self._state, self._lock = EncoderState(checked_seed(seed)), _Lock()
        self.codec = codec

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            # From here on neither encoder overwrites the arrays that both can see.
            self._state = replace(self._state, private=frozenset(), shared=True)
            return self.__dict__ | {"_state": replace(self._state, spares={})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=_Lock())

    @property
    def codec(self) -> CodecLike | Callable[[int], CodecLike]:
        """The codec or schedule as it was given. It may be replaced between steps."""
        return self._codec[0]

    @codec.setter
    def codec(self, codec: CodecLike | Callable[[int], CodecLike]) -> None:
        given: Any = codec
        if not (scheduled := is_schedule(given)):
            Rules(given)
        self._codec = codec, scheduled

    @property
    def step(self) -> int:
        """How many steps have been committed."""
        return self._state.step

    @property
    def rules(self) -> CodecLike:
        """What `codec` gives for the current step."""
        codec: Any
        codec, scheduled = self._codec
        rules: CodecLike = codec(self.step) if scheduled else codec
        return rules

    @property
    def stats(self) -> Stats:
        state = self._state
        return Stats(state.last, state.total)

    @property
    def residuals(self) -> dict[Key, Any]:
        """A copy of each residual, in float32 or wider; a `Sparse` where the inputs were sparse."""
        with self._lock:
            return {
                key: kept.values.reshape(kept.shape).copy()
                if kept.positions is None
                else Sparse(kept.positions.copy(), kept.values.copy(), kept.shape)
                for key, kept in self._state.residuals.items()
            }

    def encode(
        self,
        tensors: Any,
        *,
        codec: CodecLike | None = None,
        metadata: Mapping[str, Any] | None = None,
        version: int | None = None,
    ) -> bytes:
        """The next message: `prepare`, then `commit`. If it fails, the encoder is as it was."""
        # A subclass's `prepare` need not know of `codec`.
        options: dict[str, Any] = {} if codec is None else {"codec": codec}
        with self._lock:
            pending = self.prepare(tensors, metadata=metadata, version=version, **options)
            self.commit(pending)
            return pending.data

    @ieee
    def prepare(
        self,
        tensors: Any,
        *,
        codec: CodecLike | None = None,
        metadata: Mapping[str, Any] | None = None,
        version: int | None = None,
    ) -> Pending:
        """A message for the current step, without changing the encoder.

        `codec` is anything `encode` takes, and replaces the encoder's for this message.
        """
        with self._lock:
            state = self._state
            rules = Rules(self.rules if codec is None else codec)
            pending = self._prepare(state, tensors, rules, metadata, version)
            if self._state.epoch != state.epoch:
                raise InputError(
                    "the encoder was changed from inside its own call, by a rule, a schedule, a "
                    "method or a mapping; the outer message is dropped"
                )
            return pending

    def _prepare(
        self,
        state: EncoderState,
        tensors: Any,
        rules: Rules,
        metadata: Mapping[str, Any] | None,
        version: int | None,
    ) -> Pending:
        structure, items = unpack(tensors)
        composer = Composer(
            structure,
            metadata=metadata,
            seed=state.seed,
            nonfinite=self.nonfinite,
            threads=self.threads,
            version=version,
            step=state.step,
        )
        carried: dict[Key, tuple[Entries, float]] = {}
        out, pending = MemorySink(), Pending(b"", True, state.epoch, Totals(), {}, {}, {})
        composer.start(out.write)
        for context, plan in composer.plans(items, rules, partial(self._carry, state, carried)):
            made: dict[int, Segment] = {}
            composer.add(composer.records(context, plan, made if context.watched else None))
            totals = Totals(bytes_in=context.size * context.dtype.size)
            if context.name in carried:
                x, energy = carried.pop(context.name)
                if math.isfinite(energy) or np.isfinite(x.values).all():
                    segments = [made[place] for place in range(len(made))]
                    left = self._settle(context, x, energy, plan.header, segments, pending)
                    totals += Totals(squared_input=energy, squared_error=left)
                elif context.watched or context.feedback:
                    pending.finite = False
            pending._totals += totals
        pending._totals += Totals(messages=1, bytes_out=composer.end())
        pending.data = out.finish()
        pending._globs = {glob: glob in rules.used for glob in rules.globs}
        return pending

    def commit(self, *prepared: Pending) -> None:
        """Ends the step with these messages, which must have no name in common."""
        with self._lock:
            state = self._state
            if any(not isinstance(one, Pending) or one._epoch != state.epoch for one in prepared):
                raise InputError("a message was not prepared by this encoder in its present state")
            names = [key for one in prepared for key in one._residuals]
            if len(set(names)) != len(names):
                raise InputError("two messages of one step hold the same tensor")
            judged = _judge_globs(prepared, state.judged)
            kept = prepared if all(one.finite for one in prepared) else ()
            residuals = {key: new for one in kept for key, new in one._residuals.items()}
            freed = {key: state.residuals[key].values for key in state.private & residuals.keys()}
            last = sum((one._totals for one in prepared), Totals())
            self._state = EncoderState(
                state.seed,
                state.step + 1,
                state.residuals | residuals,
                state.warm | {key: new for one in kept for key, new in one._warm.items()},
                last,
                state.total + last,
                judged=judged,
                spares=state.spares | freed,
                private=frozenset() if state.shared else state.private.union(residuals),
            )

    def reset(self, names: Iterable[Key] | Key | None = None) -> None:
        """Forgets the residuals and warm starts of these tensors, or of all."""
        keys = [names] if isinstance(names, str | int) else names
        if not isinstance(keys, Iterable | None):
            raise InputError(f"names must be a collection of names, not {names!r}")
        chosen = None if keys is None else set(keys)
        with self._lock:
            state = self._state
            gone = {*state.residuals, *state.warm} if chosen is None else chosen
            self._state = replace(
                state,
                residuals={key: one for key, one in state.residuals.items() if key not in gone},
                warm={key: one for key, one in state.warm.items() if key not in gone},
                spares={key: one for key, one in state.spares.items() if key not in gone},
                private=state.private - gone,
                epoch=new_epoch(),
                shared=False,
            )

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, in types that `torch.load(weights_only=True)` accepts."""
        with self._lock:
            return self._state.to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues from a `state_dict()`. The codec and options stay as they were given."""
        loaded = EncoderState.from_dict(state)
        with self._lock:
            self._state = replace(loaded, judged=self._state.judged)

    def _carry(
        self,
        state: EncoderState,
        carried: dict[Key, tuple[Entries, float]],
        context: Context,
        codec: Codec,
    ) -> Entries | None:
        """Gives the values to code. Those that the next residual comes from go in `carried`."""
        source, key = context.source, context.name
        residual = state.residuals.get(key) if self.error_feedback else None
        if residual:
            try:
                residual.check(source)
            except InputError as error:
                raise error.at(key) from None
        if not source.dtype.is_float:
            return None
        context.watched = not codec.is_exact
        context.feedback = self.error_feedback and (context.watched or residual is not None)
        if context.feedback:
            x, energy = carry(source, residual, self.decay, state.spares.pop(key, None))
        else:
            x = Entries(widen(source.values), source.positions)
            energy = energy_of(x.values)
        carried[key] = x, energy
        context.warm = dict(state.warm.get(context.first_name, {}))
        if context.feedback and context.first_name != key:
            # Tied names send the same values, the first's. Each still owes what it has not sent.
            sent, _ = carry(source, state.residuals.get(context.first_name), self.decay, None)
            carried[key] = covering(x, sent, source), energy
            return sent
        if codec.is_exact and residual and (math.isfinite(energy) or np.isfinite(x.values).all()):
            # An exact step pays off what earlier steps owe.
            context.source = Source(
                source.dtype, source.shape, narrow(x.values, source.dtype), x.positions
            )
        return x

    def _settle(
        self,
        context: Context,
        x: Entries,
        energy: float,
        header: Header,
        made: list[Segment],
        pending: Pending,
    ) -> float:
        """Turns x into the next residual, and gives its sum of squares."""
        left = 0.0
        if context.watched:
            left = subtract_sent(x, energy, header, made, context)
        elif context.feedback:
            # The records have been written, so x may change even if they were views of it.
            left = native.blend(widen(context.source.values), -1.0, x.values, x.values)
        if context.feedback:
            values, positions = x.values, x.positions
            if positions is not None:
                owed = values != 0
                values, positions = values[owed], positions[owed]
            pending._residuals[context.name] = Residual(
                context.dtype, context.shape, values, positions
            )
        if context.warm:
            pending._warm[context.name] = context.warm
        return left


def _judge_globs(prepared: tuple[Pending, ...], judged: frozenset[str]) -> frozenset[str]:
    """Warns of globs that the whole of their first step has not used, and gives all seen so far."""
    used = {glob for one in prepared for glob, matched in one._globs.items() if matched}
    new = dict.fromkeys(glob for one in prepared for glob in one._globs if glob not in judged)
    warn_unused(new, used)
    return judged.union(new) if used else judged
