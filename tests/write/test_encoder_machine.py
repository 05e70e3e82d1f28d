"""`Encoder` under interrupts, threads, re-entry and copying, against a plain model."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from samples import BF16, assert_same, normal

import gradwire as gw

CODEC = "topk(k=3) + affine(bits=4)"
CLONES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
}


def tensors_of(names, seed):
    return {name: normal(12, seed=10 * seed + ord(name)) for name in names}


def interrupted(call, at, opcodes=False):
    """Raises KeyboardInterrupt at the encoder's `at`-th line or bytecode. True if it got so far."""
    events, before = count(), sys.gettrace()

    def trace(frame, event, argument):
        if frame.f_globals["__name__"] not in (
            "gradwire.write.feedback.encoder",
            "gradwire.write.feedback.residual",
        ):
            return None
        frame.f_trace_opcodes = opcodes
        if event == ("opcode" if opcodes else "line") and next(events) == at:
            raise KeyboardInterrupt
        return trace

    # Python 3.12 traces bytecodes only if some frame asked before tracing began.
    sys._getframe().f_trace_opcodes = opcodes
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def plain_step(residuals, tensors):
    """The message, and the residuals that it leaves."""
    x = {name: residuals.get(name, 0) + g for name, g in tensors.items()}
    data = gw.encode(x, CODEC)
    return data, residuals | {name: x[name] - y for name, y in gw.decode(data).items()}


NAMES, SEEDS = st.sampled_from(["a", "b", "ab", "abc"]), st.integers(0, 9)
WHICH, WHEN = st.integers(0, 11), st.none() | st.integers(0, 200)


class Machine(RuleBasedStateMachine):
    """A model is (step, residuals), and is replaced at each change: a copy shares it until then."""

    def __init__(self):
        super().__init__()
        self.encoders, self.models = [gw.Encoder(CODEC)], [(0, {})]
        self.pending, self.saved = [], []

    def pick(self, which):
        which %= len(self.encoders)
        return which, self.encoders[which], self.models[which]

    def change(self, which, call, model, when):
        """An interrupted call must leave the old model or the new one, as `agree` then checks."""
        encoder = self.encoders[which]
        before = encoder.state_dict()
        if not interrupted(call, when) or encoder.state_dict() != before:
            self.models[which] = model
        else:
            # A reset or a load that changes no value may still have outdated its messages.
            self.pending = []

    @rule(which=WHICH, names=NAMES, seed=SEEDS, when=WHEN)
    def encode(self, which, names, seed, when):
        which, encoder, (step, residuals) = self.pick(which)
        expected, left = plain_step(residuals, tensors_of(names, seed))

        def call():
            assert encoder.encode(tensors_of(names, seed)) == expected

        self.change(which, call, (step + 1, left), when)

    @rule(which=WHICH, names=NAMES, seed=SEEDS)
    def prepare(self, which, names, seed):
        _, encoder, model = self.pick(which)
        expected, left = plain_step(model[1], tensors_of(names, seed))
        pending = encoder.prepare(tensors_of(names, seed))
        assert pending.data == expected
        self.pending = [(pending, model, left), *self.pending[:2]]

    @precondition(lambda self: self.pending)
    @rule(which=WHICH, one=WHICH, when=WHEN, how=st.sampled_from([None, *CLONES]))
    def commit(self, which, one, when, how):
        which, encoder, model = self.pick(which)
        pending, its_model, left = self.pending[one % len(self.pending)]
        call = partial(encoder.commit, CLONES[how](pending) if how else pending)
        if its_model is model:
            self.change(which, call, (model[0] + 1, left), when and when // 10)
        else:
            with pytest.raises(gw.InputError):
                call()

    @rule(which=WHICH, seed=SEEDS)
    def refuse(self, which, seed):
        with pytest.raises(gw.NonFiniteError):
            self.pick(which)[1].encode(tensors_of("ab", seed) | {"d": np.array([np.nan])})

    @rule(which=WHICH, names=st.none() | NAMES.map(list), when=WHEN)
    def reset(self, which, names, when):
        which, encoder, (step, residuals) = self.pick(which)
        left = {name: x for name, x in residuals.items() if names and name not in names}
        self.change(which, partial(encoder.reset, names), (step, left), when and when // 10)

    @rule(which=WHICH, how=st.sampled_from(list(CLONES)))
    def clone(self, which, how):
        _, encoder, model = self.pick(which)
        self.encoders = [*self.encoders[-2:], CLONES[how](encoder)]
        self.models = [*self.models[-2:], model]

    @rule(which=WHICH)
    def save(self, which):
        _, encoder, model = self.pick(which)
        self.saved.append((encoder.state_dict(), model))

    @precondition(lambda self: self.saved)
    @rule(which=WHICH, one=WHICH, when=WHEN)
    def load(self, which, one, when):
        which, encoder, _ = self.pick(which)
        state, (step, left) = self.saved[one % len(self.saved)]
        call = partial(encoder.load_state_dict, state)
        self.change(which, call, (step, left), when and when // 40)

    @invariant()
    def agree(self):
        for encoder, (step, residuals) in zip(self.encoders, self.models, strict=True):
            assert encoder.step == encoder.stats.total.messages == step
            assert_same(dict(sorted(encoder.residuals.items())), dict(sorted(residuals.items())))


TestMachine = Machine.TestCase
TestMachine.settings = settings(stateful_step_count=40)


def warmed_up(codec=CODEC, steps=2):
    encoder = gw.Encoder(codec, seed=0)
    for step in range(steps):
        encoder.encode(tensors_of("ab", step))
    return encoder


@pytest.mark.parametrize("action", ["commit", "reset", "load_state_dict"])
def test_an_interrupt_at_any_bytecode_does_all_or_nothing(action):
    state = warmed_up(steps=1).state_dict()

    def outcome(at):
        encoder = warmed_up()
        pending = encoder.prepare(tensors_of("ab", 2))
        argument = {"commit": pending, "reset": ["a", "b"], "load_state_dict": state}[action]
        cut = at is not None and interrupted(partial(getattr(encoder, action), argument), at, True)
        later = [encoder.encode(tensors_of("ab", step)) for step in (3, 4)]
        return cut, (later, encoder.state_dict())

    nothing, everything = outcome(None)[1], outcome(10**6)[1]
    for at in count():
        cut, found = outcome(at)
        assert found in (nothing, everything)
        if not cut:
            break
    assert at > 10


@pytest.mark.parametrize("how", CLONES)
def test_a_copy_is_independent(how):
    encoder, alone = warmed_up(), warmed_up()
    twin = CLONES[how](encoder)
    for step in range(4):
        encoder.encode(tensors_of("ab", 20 + step))
    for step in range(4):
        assert twin.encode(tensors_of("ab", step)) == alone.encode(tensors_of("ab", step))
    assert (encoder.step, twin.state_dict()) == (6, alone.state_dict())


@pytest.mark.parametrize("how", CLONES)
def test_an_encoder_and_its_copy_may_commit_the_same_message(how):
    encoder, alone = warmed_up(), warmed_up(steps=3)
    pending = encoder.prepare(tensors_of("ab", 2))
    twin = CLONES[how](encoder)
    encoder.commit(pending)
    for step in range(4):
        encoder.encode(tensors_of("ab", step))
    twin.commit(pending)
    assert twin.state_dict() == alone.state_dict()


@pytest.mark.parametrize("how", CLONES)
def test_a_copied_dtype_is_the_same_object(how):
    from gradwire.tensors.dtypes import BY_NUMPY, DTYPES

    assert all(CLONES[how](dtype) is dtype for dtype in (*DTYPES, BY_NUMPY[BF16]))


def test_threads_take_turns():
    """The rule holds the first thread inside its call until the second has had time to get in."""
    inside, passed = threading.Event(), threading.Event()

    def rule(name, shape, dtype):
        if not inside.is_set():
            inside.set()
            passed.wait(0.2)
        return CODEC

    encoder, tensors = gw.Encoder(rule), tensors_of("ab", 0)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(encoder.encode, tensors)
        inside.wait()
        second = encoder.encode(tensors)
        passed.set()
    alone = gw.Encoder(CODEC)
    assert [first.result(), second] == [alone.encode(tensors), alone.encode(tensors)]
    assert_same(encoder.residuals, alone.residuals)


def test_many_threads_lose_no_step():
    encoder, alone, x = gw.Encoder(CODEC), gw.Encoder(CODEC), normal(50_000)
    with ThreadPoolExecutor(4) as pool:
        sent = list(pool.map(encoder.encode, [x] * 60))
    assert sorted(sent) == sorted(alone.encode(x) for _ in range(60))
    assert_same(encoder.residuals, alone.residuals)


def test_a_rule_may_read_its_encoder_but_a_change_drops_the_outer_message():
    def rule(name, shape, dtype):
        inner(encoder)
        return CODEC

    encoder, alone = warmed_up(), warmed_up()
    encoder.codec = rule
    for inner in gw.Encoder.state_dict, copy.copy, lambda encoder: encoder.residuals:  # noqa: B007
        assert encoder.encode(tensors_of("ab", 2)) == alone.encode(tensors_of("ab", 2))

    def inner(encoder):
        encoder.encode(tensors_of("ab", 3), codec=CODEC)

    with pytest.raises(gw.InputError, match="inside its own call"):
        encoder.prepare(tensors_of("a", 4))
    inner(alone)
    assert encoder.state_dict() == alone.state_dict()
