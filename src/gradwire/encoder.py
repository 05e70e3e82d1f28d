"""`Encoder`: a series of messages with error feedback.

A message is prepared against the committed state and changes none of it; committing swaps the new
residuals in. So a step that fails, or that a caller drops, leaves no trace.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from ._kernels import ieee
from .arrays import Source, unpack
from .composing import Composer, checked_seed, keeps_nonfinite
from .dtypes import Array, narrow, widen
from .encoder_state import EncoderState, Stats, Totals
from .errors import InputError
from .feedback import Residual, blend, carry, subtract_sent
from .layers.header import Header, Key
from .layers.segment import Segment
from .methods.codec import Codec
from .methods.job import Context, Entries
from .methods.rules import CodecLike, Rules
from .methods.statistics import energy_of
from .pool import thread_count
from .sinks import MemorySink
from .sparse import Sparse


@dataclass(eq=False)
class Pending:
    """A message whose effect on its `Encoder` waits for `commit`.

    `finite` is false if a tensor that has feedback held NaN or infinity; then committing advances
    the step, and changes no residual.
    """

    data: bytes = field(repr=False)
    finite: bool
    _epoch: object = field(repr=False)
    _totals: Totals = field(repr=False)
    _residuals: dict[Key, Residual] = field(repr=False)
    _warm: dict[Key, dict[str, Any]] = field(repr=False)


def _takes_step(codec: object) -> bool:
    """Rules take a name, a shape and a dtype, so a function that can take one argument is not."""
    try:
        return callable(codec) and bool(inspect.signature(codec).bind(0))
    except (TypeError, ValueError):
        return False


class Encoder:
    """Encodes one step's tensors after another, adding to each what earlier messages lost of it.

    With residual e and input g, a message holds C(x) for x = decay * e + g, and e becomes x less
    what that decodes to. `codec` is anything `encode` takes, or a function of the step that gives
    such a thing. Every message decodes alone. One thread at a time may use an encoder.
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
        self.codec, self.error_feedback, self.decay = codec, bool(error_feedback), float(decay)
        self.nonfinite, self.threads = nonfinite, threads
        self._state = EncoderState(checked_seed(seed))
        if not _takes_step(codec):
            Rules(self.rules)
        # Each residual's previous memory, so that a step need not ask the system for fresh pages.
        self._spares: dict[Key, Array] = {}
        self._epoch = object()

    @property
    def step(self) -> int:
        """How many steps have been committed."""
        return self._state.step

    @property
    def rules(self) -> CodecLike:
        """What `codec` gives for the current step."""
        codec: Any = self.codec
        rules: CodecLike = codec(self.step) if _takes_step(codec) else codec
        return rules

    @property
    def stats(self) -> Stats:
        return Stats(self._state.last, self._state.total)

    @property
    def residuals(self) -> dict[Key, Any]:
        """A copy of each residual, in float32 or wider; a `Sparse` where the inputs were sparse."""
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
        """The next message. If it raises, the encoder is as it was."""
        # A subclass's `prepare` need not know of `codec`.
        options: dict[str, Any] = {} if codec is None else {"codec": codec}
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
        """A message for the current step, without changing the encoder."""
        structure, items = unpack(tensors)
        rules, state = Rules(self.rules if codec is None else codec), self._state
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
        out, pending = MemorySink(), Pending(b"", True, self._epoch, Totals(), {}, {})
        composer.start(out.write)
        for context, plan in composer.plans(items, rules, partial(self._carry, carried=carried)):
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
        return pending

    def commit(self, *prepared: Pending) -> None:
        """Ends the step with these messages, which must have no name in common."""
        if any(not isinstance(one, Pending) or one._epoch is not self._epoch for one in prepared):
            raise InputError("a message was not prepared by this encoder in its present state")
        names = [key for one in prepared for key in one._residuals]
        if len(set(names)) != len(names):
            raise InputError("two messages of one step hold the same tensor")
        state = self._state
        for one in prepared if all(one.finite for one in prepared) else ():
            self._spares |= {
                k: state.residuals[k].values for k in one._residuals if k in state.residuals
            }
            state.residuals |= one._residuals
            state.warm |= one._warm
        state.last = sum((one._totals for one in prepared), Totals())
        state.total += state.last
        state.step += 1
        self._epoch = object()

    def reset(self, names: Iterable[Key] | Key | None = None) -> None:
        """Forgets the residuals and warm starts of these tensors, or of all."""
        state = self._state
        keys = [names] if isinstance(names, str | int) else names
        if not isinstance(keys, Iterable | None):
            raise InputError(f"names must be a collection of names, not {names!r}")
        for key in [*state.residuals, *state.warm] if keys is None else list(keys):
            for kept in (state.residuals, state.warm, self._spares):
                kept.pop(key, None)
        self._epoch = object()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, in types that `torch.load(weights_only=True)` accepts."""
        return self._state.to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues from a `state_dict()`. The codec and options stay as they were given."""
        self._state, self._spares, self._epoch = EncoderState.from_dict(state), {}, object()

    def _carry(
        self, context: Context, codec: Codec, carried: dict[Key, tuple[Entries, float]]
    ) -> Entries | None:
        source, key = context.source, context.name
        residual = self._state.residuals.get(key) if self.error_feedback else None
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
            x, energy = carry(source, residual, self.decay, self._spares.pop(key, None))
        else:
            x = Entries(widen(source.values), source.positions)
            energy = energy_of(x.values)
        carried[key] = x, energy
        context.warm = dict(self._state.warm.get(key, {}))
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
            left = blend(widen(context.source.values), -1.0, x.values, x.values)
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
