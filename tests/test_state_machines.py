"""`Accumulator`, `Reader` and `Writer` against plain models, with failures and copies between."""

import copy
import gc
import io
import os
import pickle
import tempfile

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from interrupts import interrupted
from samples import F32, assert_same

import gradwire as gw

COPIES = st.sampled_from([copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
NEVER = 10**9


def lines(most):
    """Where a call is interrupted, spread evenly: `st.integers` favours the ends."""
    return st.just(NEVER) | st.sampled_from(range(0, most, 3))


def update(seed):
    """Small whole numbers, whose sums are exact."""
    values = np.random.default_rng(seed).integers(-9, 9, 6)
    return {"w": values.astype(F32), "z": values * (1 + 2j), "n": values}


class Sums(RuleBasedStateMachine):
    """Each accumulator is paired with the list of what it holds, or None if it must refuse."""

    def __init__(self):
        super().__init__()
        self.all = [[gw.Accumulator(update(0)), []]]

    @rule(which=st.integers(0, 3), seed=st.integers(0, 9), weight=st.integers(1, 3), at=lines(900))
    def add(self, which, seed, weight, at):
        total, added = pair = self.all[which % len(self.all)]
        data = gw.encode(update(seed), "topk(k=6)" if seed % 2 else "raw")
        if added is None:
            with pytest.raises(gw.InputError, match="reset"):
                total.add(data)
            return
        cut = interrupted(lambda: total.add(data, weight), at)
        try:
            if not cut or total.count > len(added):
                added.append((weight, update(seed)))
        except gw.InputError:
            pair[1] = None

    @rule(which=st.integers(0, 3), fault=st.sampled_from(["cut", "nan", "shape"]))
    def add_a_bad_message(self, which, fault):
        last = {"cut": np.ones(6, complex), "nan": np.full(6, np.nan + 0j), "shape": np.ones(2)}
        data = gw.encode(update(1) | {"z": last[fault]})
        with pytest.raises(gw.GradwireError):
            self.all[which % len(self.all)][0].add(data[:-1] if fault == "cut" else data)

    @rule(which=st.integers(0, 3))
    def reset(self, which):
        pair = self.all[which % len(self.all)]
        pair[0].reset()
        pair[1] = []

    @precondition(lambda self: len(self.all) < 4 and self.all[-1][1] is not None)
    @rule(how=COPIES)
    def duplicate(self, how):
        total, added = self.all[-1]
        self.all.append([how(total), list(added)])

    @invariant()
    def each_holds_what_was_added_to_it(self):
        for total, added in self.all:
            if added is None:
                with pytest.raises(gw.InputError, match="reset"):
                    total.sum()
                continue
            found = total.sum()
            assert (total.count, total.weight) == (len(added), sum(w for w, _ in added))
            for name in "wz":
                assert (found[name] == sum(w * tensors[name] for w, tensors in added)).all()
            assert (found["n"] == np.max([t["n"] for _, t in added] or [0], axis=0)).all()


class Unreliable(io.BytesIO):
    """Moves a few bytes at a time, and times out once after `patience` more calls."""

    patience = NEVER

    def _wait(self):
        self.patience -= 1
        if self.patience == -1:
            raise TimeoutError

    def read(self, size):
        self._wait()
        return super().read(min(size, 40))

    def write(self, data):
        self._wait()
        return super().write(data[:40])


PATIENCE = st.just(NEVER) | st.integers(0, 8)


class Reading(RuleBasedStateMachine):
    """A call gives the right answer, or times out, or follows an interrupt and says so."""

    @initialize()
    def start(self):
        self.data = gw.encode(update(0), metadata={"step": 1})
        self.stream = Unreliable(self.data + b"the next message")
        self.reader, self.left, self.was_cut = gw.Reader(self.stream), update(0), False

    def answers(self, call, patience, at):
        """A list of the call's result, or an empty one if it failed as it may."""
        self.stream.patience, results = patience, []
        try:
            self.was_cut |= interrupted(lambda: results.append(call()), at)
        except TimeoutError:
            assert self.stream.patience == -1
        except gw.InputError as error:
            assert self.was_cut and "interrupted" in str(error)
        return results

    @rule(patience=PATIENCE, at=lines(400))
    def take_one(self, patience, at):
        for pair in self.answers(lambda: next(self.reader, None), patience, at):
            assert (pair is None) == (not self.left)
            if pair:
                name = next(iter(self.left))
                assert_same(dict([pair]), {name: self.left.pop(name)})

    @rule(patience=PATIENCE, at=lines(1500))
    def take_the_rest(self, patience, at):
        for tensors in self.answers(self.reader.read, patience, at):
            assert_same(tensors, self.left)
            self.left = {}
            assert self.stream.tell() == len(self.data)

    @rule(patience=PATIENCE, at=lines(200), question=st.integers(0, 2))
    def ask(self, patience, at, question):
        call, right = [
            (lambda: self.reader.metadata, {"step": 1}),
            (lambda: self.reader.structure, "mapping"),
            (self.reader.at_end, False),
        ][question]
        assert self.answers(call, patience, at) in ([], [right])

    @rule(how=COPIES)
    def duplicate(self, how):
        with pytest.raises(TypeError, match="open stream"):
            how(self.reader)


class Writing(RuleBasedStateMachine):
    """If `close` returns, the target holds exactly the tensors whose `write` returned."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.path = os.path.join(self.folder.name, "a.gw")

    @initialize(to_path=st.booleans())
    def start(self, to_path):
        self.to_path = to_path
        self.begin()

    def begin(self):
        self.stream, self.written, self.troubled = Unreliable(), [], False
        self.old = gw.encode(update(0))
        with open(self.path, "wb") as file:
            file.write(self.old)
        self.writer = gw.Writer(self.path if self.to_path else self.stream, structure="list")

    def returns(self, call, patience, at):
        self.stream.patience = patience
        try:
            if not interrupted(call, at):
                return True
        except TimeoutError:
            assert self.stream.patience == -1
        except gw.InputError:
            assert self.troubled
        self.troubled = True
        return False

    def target(self):
        with open(self.path, "rb") as file:
            return file.read() if self.to_path else self.stream.getvalue()

    @rule(seed=st.integers(0, 9), patience=PATIENCE, at=lines(400))
    def write(self, seed, patience, at):
        x = update(seed)["w"]
        if self.returns(lambda: self.writer.write(None, x), patience, at):
            self.written.append(x)

    @rule()
    def write_what_is_refused(self):
        with pytest.raises(gw.InputError):
            self.writer.write(None, np.array([np.nan]), "sign")

    @rule(patience=PATIENCE, at=lines(70))
    def close_and_try_again(self, patience, at):
        if any([self.returns(self.writer.close, patience, line) for line in (at, NEVER)]):
            assert self.target() == gw.encode(self.written)
        elif self.to_path:
            assert self.target() in (self.old, gw.encode(self.written))
        elif self.target() != gw.encode(self.written):
            with pytest.raises(gw.TruncatedError):
                gw.decode(self.target())
        self.drop()

    @rule()
    def abandon(self):
        self.writer.abandon()
        with pytest.raises(gw.InputError):
            self.writer.close()
        if self.to_path:
            assert self.target() == self.old
        else:
            with pytest.raises(gw.TruncatedError):
                gw.decode(self.target())
        self.drop()

    @rule()
    def drop(self):
        del self.writer
        if len(os.listdir(self.folder.name)) > 1:
            gc.collect()  # A traceback may be holding the writer.
        assert os.listdir(self.folder.name) == ["a.gw"]
        self.begin()

    @rule(how=COPIES)
    def duplicate(self, how):
        with pytest.raises(TypeError, match="open stream"):
            how(self.writer)

    def teardown(self):
        self.folder.cleanup()


TestAccumulator, TestReader, TestWriter = Sums.TestCase, Reading.TestCase, Writing.TestCase
TestAccumulator.settings = TestWriter.settings = settings(stateful_step_count=20)
TestReader.settings = settings(stateful_step_count=8)
