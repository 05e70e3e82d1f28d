"""`Quorum`: a link to whichever islands a torchft `Manager` finds for a round.

This is all that touches torchft. Its manager has no public way to read its settings or its process
group, which is why the `torchft` extra allows one minor version.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import AllToAllOptions

import gradwire as gw

from .islands import Island
from .link import Link

_STATE_KEY = "gradwire"
_log = logging.getLogger(__name__)


class RoundFailed(Exception):
    """For a reason that is not this island's fault, so that it can go on."""


class _Group:
    """The manager's group for one round. After a failure the manager makes it anew, so an exchange
    that was cut short does not count against the next."""


class Quorum(Link):
    """`open` starts a round and `close` votes on it. In between, `gather` gives the messages of the
    islands in `sending`, and the others only listen."""

    def __init__(self, manager: Any, tensors: Iterable[Tensor]) -> None:
        _check(manager)
        self.manager, self._group = manager, None
        self.rank, self.size, self.sent, self.sending = 0, 1, 0, [0]
        self.island_rank: int = manager._group_rank
        self.island_size: int = manager._group_world_size
        self.timeout: float = manager._quorum_timeout.total_seconds()
        on_host = "gloo" in manager._pg.getBackendName()
        host = torch.device("cpu")
        self.device = host if on_host else next((one.device for one in tensors), host)
        self._received: Any = None
        self.begin(None)

    def __getstate__(self) -> NoReturn:
        raise gw.InputError("a DiLoCo with a manager cannot be copied: save its state_dict()")

    @property
    def group(self) -> Any:
        return self._group

    @property
    def senders(self) -> int:
        return len(self.sending)

    @property
    def is_open(self) -> bool:
        return self._group is not None

    def offer(self, state: Callable[[], Any]) -> None:
        """The manager gives `state()` to any island that is behind this one."""
        self.manager.register_state_dict_fn(_STATE_KEY, self._receive, state)

    def open(self) -> Any:
        """Waits for a quorum. If this island is behind, it gives the state of one that is not."""
        self.abandon()
        self.manager.start_quorum()
        self._group = _Group()
        self.rank, self.size = self.manager.participating_rank(), self.manager.num_participants()
        self.sending = list(range(self.size))
        self.begin({})
        received, self._received = self._received, None
        return received

    def gather_together(self, island: Island, message: bytes) -> list[memoryview]:
        """A round's first exchange. It fails on all the ranks of an island, or on none."""
        if self.size < (least := self.manager._min_replica_size):
            raise RoundFailed(f"{self.size} islands are present, and min_replica_size is {least}")
        arrived, failure = [], ""
        try:
            arrived = self.gather(message)
        except RoundFailed as error:
            failure = str(error)
        if failure := max(island.gather(failure)):
            self.manager._pg.abort()
            raise RoundFailed(failure)
        return arrived

    def close(self, island: Island, error: BaseException | None = None) -> bool:
        """Whether this island applies the round. An `error` other than `RoundFailed` is raised, on
        all its ranks."""
        try:
            with island.together():
                if error and not isinstance(error, RoundFailed):
                    raise error
        except Exception as own:
            self._vote(own)
            raise
        return self._vote(error)

    def abandon(self) -> None:
        """Votes against a round that was left open, so that the manager makes a new group."""
        if self.is_open:
            self._vote(RoundFailed("it was abandoned"))

    def last_error(self) -> object:
        errored = self.manager.errored()
        return errored.original_exception if errored else "another rank of this island failed"

    def gather(self, message: bytes) -> list[memoryview]:
        arrived = super().gather(message if self.rank in self.sending else b"")
        return [arrived[rank] for rank in self.sending]

    def exchange(self, outgoing: Sequence[bytes] | None) -> list[memoryview]:
        """Only the island that has failed raises its error."""
        own = self.error
        try:
            return super().exchange(outgoing)
        except (RoundFailed, gw.GradwireError) as error:
            if own:
                raise own from None
            if isinstance(error, RoundFailed | gw.MismatchError):
                raise
            raise RoundFailed(f"another island failed: {error}") from error

    def _all_to_all(self, out: Tensor, own: Tensor, out_sizes: list[int], sizes: list[int]) -> None:
        group = self.manager._pg
        try:
            group.alltoall_base(out, own, out_sizes, sizes, AllToAllOptions()).wait()
            return
        except Exception as error:  # Each backend has kinds of its own.
            reason = f"the exchange was cut short: {error}"
        # Closed connections tell the islands that wait for this one, sooner than their timeout.
        group.abort()
        raise RoundFailed(reason)

    def _receive(self, state: Any) -> None:
        # Before the first round, torchft gives each rank of an island another island's state.
        if self.manager.current_step():
            self._received = state

    def _vote(self, error: BaseException | None) -> bool:
        self._group = None
        if error:
            _log.warning("this island drops a round: %s", error)
            self.manager.report_error(error)
        return bool(self.manager.should_commit())


def _check(manager: Any) -> None:
    try:
        from torchft.manager import Manager, WorldSizeMode
    except ImportError as error:
        raise ImportError(
            "manager= needs torchft: run `pip install 'gradwire[torchft]'`"
        ) from error
    if not isinstance(manager, Manager):
        raise gw.InputError(f"manager must be a torchft Manager, not {type(manager).__name__}")
    if manager._use_async_quorum:
        raise gw.InputError(
            "the manager needs use_async_quorum=False, so that an island recovers before its round"
        )
    if manager._replica_world_size_mode != WorldSizeMode.DYNAMIC:
        raise gw.InputError(
            "the manager needs world_size_mode=WorldSizeMode.DYNAMIC: every island's steps count, "
            "and none is a spare"
        )
    if _STATE_KEY in manager._user_state_dicts:
        raise gw.InputError("the manager has served another DiLoCo: make a new one")
