"""`Encoder`: a series of messages with error feedback.

A message is prepared against the committed state and changes none of it; committing swaps a new
state in, by one assignment. So a step that fails, is interrupted or is dropped leaves no trace.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from threading import RLock
from typing import Any

from ..._kernels import ieee
from ...errors import InputError
from ...format.wire.limits import Limits, limits_or_default
from ...methods.plan import MethodState
from ...methods.rules import CodecLike, Rules, warn_unused
from ...methods.schedules import is_schedule
from ...tensors.nested.tree import Tree
from ...tensors.sparse import Sparse
from ...tensors.structure import Key, unpack
from ...threads import thread_count
from ..message import MessageWriter
from ..options import checked_seed, keeps_nonfinite
from ..sinks import MemorySink
from .residual import Residual
from .state import EncoderState, Stats, Totals, new_epoch
from .step import Step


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
    _warm: dict[Key, MethodState] = field(repr=False)
    # Each glob of its rules, and whether a tensor fell to it.
    _globs: dict[str, bool] = field(repr=False)
    # What a subclass of `Encoder` passes from its `prepare` to its `commit`.
    extra: Any = field(default=None, repr=False)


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
        limits: Limits | None = None,
        threads: int | None = None,
    ) -> None:
        if not isinstance(decay, float | Real) or not 0 <= decay <= 1:
            raise InputError(f"decay must be from 0 to 1, not {decay!r}")
        keeps_nonfinite(nonfinite)
        thread_count(threads)
        self.error_feedback, self.decay = bool(error_feedback), float(decay)
        self.nonfinite, self.limits, self.threads = nonfinite, limits_or_default(limits), threads
        self._state = EncoderState(checked_seed(seed))
        # Calls hold it, and a subclass guards its own state with it.
        self.lock = RLock()
        self.codec = codec

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            # From here on neither encoder overwrites the arrays that both can see.
            self._state = replace(self._state, private=frozenset(), shared=True)
            return self.__dict__ | {"_state": replace(self._state, spares={}), "lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, lock=RLock())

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
        with self.lock:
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
        base: Any = None,
        version: int | None = None,
        tree: Tree | None = None,
    ) -> bytes:
        """The next message: `prepare`, then `commit`. If it fails, the encoder is as it was."""
        # A subclass's `prepare` need not know of these.
        given: dict[str, Any] = {"codec": codec, "base": base, "tree": tree}
        options = {name: one for name, one in given.items() if one is not None}
        with self.lock:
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
        base: Any = None,
        version: int | None = None,
        tree: Tree | None = None,
    ) -> Pending:
        """A message for the current step, without changing the encoder.

        `codec` is anything `encode` takes, and replaces the encoder's for this message. With
        `base`, the message holds the difference from it of the tensors plus their residuals.
        """
        with self.lock:
            state = self._state
            rules = Rules(self.rules if codec is None else codec)
            structure, items, tree = unpack(tensors, tree)
            message = MessageWriter(
                structure,
                metadata,
                state.seed,
                self.nonfinite,
                base,
                version,
                self.threads,
                step=state.step,
                items=items,
                tree=tree,
                limits=self.limits,
            )
            pending = self._write(message, state, items, rules)
            if self._state.epoch != state.epoch:
                raise InputError(
                    "the encoder was changed from inside its own call, by a rule, a schedule, a "
                    "method or a mapping; the outer message is dropped"
                )
            return pending

    def _write(
        self, message: MessageWriter, state: EncoderState, items: Any, rules: Rules
    ) -> Pending:
        out, step = MemorySink(), Step(state, self.error_feedback, self.decay)
        message.start(out.write)
        for job, plan in message.plans(items, rules, step):
            step.settle(job, plan, message.write(job, plan))
        totals = step.totals(message.end())
        globs = {glob: glob in rules.used for glob in rules.globs}
        return Pending(
            out.finish(), step.finite, state.epoch, totals, step.residuals, step.warm, globs
        )

    def commit(self, *prepared: Pending) -> None:
        """Ends the step with these messages, which must have no name in common."""
        with self.lock:
            state = self._state
            if any(not isinstance(one, Pending) or one._epoch != state.epoch for one in prepared):
                raise InputError("a message was not prepared by this encoder in its present state")
            names = [key for one in prepared for key in one._residuals]
            if len(set(names)) != len(names):
                raise InputError("two messages of one step hold the same tensor")
            checked_globs = _warn_of_globs(prepared, state.checked_globs)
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
                checked_globs=checked_globs,
                spares=state.spares | freed,
                private=frozenset() if state.shared else state.private.union(residuals),
            )

    def reset(self, names: Iterable[Key] | Key | None = None) -> None:
        """Forgets the residuals and warm starts of these tensors, or of all."""
        keys = [names] if isinstance(names, str | int) else names
        if not isinstance(keys, Iterable | None):
            raise InputError(f"names must be a collection of names, not {names!r}")
        self.forget(None if keys is None else set(keys))

    def forget(self, names: set[Key] | None) -> None:
        """What `reset` does once it has read its argument. A subclass with state extends this."""
        with self.lock:
            state = self._state
            gone = {*state.residuals, *state.warm} if names is None else names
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
        with self.lock:
            return self._state.to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues from a `state_dict()`. The codec and options stay as they were given."""
        loaded = EncoderState.from_dict(state)
        with self.lock:
            self._state = replace(loaded, checked_globs=self._state.checked_globs)


def _warn_of_globs(prepared: tuple[Pending, ...], checked_globs: frozenset[str]) -> frozenset[str]:
    """Warns of globs that the whole of their first step has not used, and gives all seen so far."""
    used = {glob for one in prepared for glob, matched in one._globs.items() if matched}
    new = dict.fromkeys(
        glob for one in prepared for glob in one._globs if glob not in checked_globs
    )
    warn_unused(new, used)
    return checked_globs.union(new) if used else checked_globs
