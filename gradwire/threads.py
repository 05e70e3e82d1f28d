"""One pool of threads for independent segments. The kernels release the GIL, so they overlap."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar

from ._kernels import native
from .errors import InputError

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

T = TypeVar("T")

# Past a handful of threads memory bandwidth is the limit, and training needs the other cores.
_DEFAULT_MOST = 8

# A task over fewer elements takes about as long as handing it over does.
_BUNDLE = 1 << 19

_pools: dict[int, "ThreadPoolExecutor"] = {}
if hasattr(os, "register_at_fork"):
    # A child has none of its parent's threads, so work given to an inherited pool would never run.
    os.register_at_fork(after_in_child=_pools.clear)


def thread_count(threads: int | None) -> int:
    if threads is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, _DEFAULT_MOST)
    if not isinstance(threads, (int, Integral)) or threads < 1:
        raise InputError(f"threads must be a positive integer or None, not {threads!r}")
    return int(threads)


def _submit(threads: int, task: Callable[[], T]) -> "Future[T]":
    from concurrent.futures import Future

    try:
        from concurrent.futures import ThreadPoolExecutor

        pool = _pools.get(threads) or _pools.setdefault(threads, ThreadPoolExecutor(threads))
        # A thread keeps the floating-point mode of whoever happened to start it.
        return pool.submit(native.call_exactly, task)
    except RuntimeError:
        if threading.main_thread().is_alive():
            raise
    # The interpreter is exiting and starts no more work, but a last save should succeed.
    done: Future[T] = Future()
    done.set_result(task())
    return done


class Pipeline:
    """Tasks in flight, in order. Their number is bounded, and so is the memory that they hold."""

    __slots__ = ("_running", "_threads")

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._running: deque[Future[Any]] = deque()

    def start(self, task: Callable[[], Any]) -> None:
        self._running.append(_submit(self._threads, task))

    def full(self) -> bool:
        return len(self._running) > 2 * self._threads

    def next(self) -> Any:
        """The oldest task's result. If it failed, no other task is left running."""
        try:
            return self._running.popleft().result()
        except BaseException:
            self.abandon()
            raise

    def drain(self) -> Iterator[Any]:
        while self._running:
            yield self.next()

    def abandon(self) -> None:
        while self._running:
            future = self._running.pop()
            if not future.cancel():
                future.exception()


def run_in_order(tasks: Sequence[Callable[[], T]], threads: int) -> Iterator[T]:
    if threads == 1 or len(tasks) == 1:
        for task in tasks:
            yield task()
        return
    pipeline = Pipeline(threads)
    try:
        for task in tasks:
            pipeline.start(task)
            if pipeline.full():
                yield pipeline.next()
        yield from pipeline.drain()
    finally:
        pipeline.abandon()


def run_all(tasks: Sequence[Callable[[], T]], threads: int) -> list[T]:
    """For results that are all kept anyway. No thread waits for an earlier, longer task."""
    if threads == 1 or len(tasks) == 1:
        return [task() for task in tasks]
    pipeline = Pipeline(threads)
    try:
        for task in tasks:
            pipeline.start(task)
        return list(pipeline.drain())
    finally:
        pipeline.abandon()


def run_bundled(tasks: Iterable[tuple[int, Callable[[], T]]], threads: int) -> Iterator[T]:
    """In order, for tasks that are made as they are needed. Each comes with the number of elements
    that it reads, and small ones go to a thread together."""
    pipeline, bundle, total = Pipeline(threads), list[Callable[[], T]](), 0
    try:
        for size, task in tasks:
            if threads == 1:
                yield task()
                continue
            bundle.append(task)
            if (total := total + size + _BUNDLE // 256) >= _BUNDLE:
                pipeline.start(partial(run_all, bundle, 1))
                bundle, total = [], 0
                if pipeline.full():
                    yield from pipeline.next()
        for results in pipeline.drain():
            yield from results
        yield from run_all(bundle, 1)
    finally:
        pipeline.abandon()
