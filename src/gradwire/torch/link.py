"""Bytes of unequal length between ranks, and errors that reach every rank.

An exchange is two all-to-alls: lengths, then bytes. A rank that has failed does not leave the
others waiting. It joins the next exchange with its error in place of its messages, marked by a
negative length, and every rank raises there.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn, TypeAlias

import numpy as np
import torch
import torch.distributed as dist

import gradwire as gw

Group: TypeAlias = "dist.ProcessGroup | None"

_LENGTH_BYTES = 8


class Link:
    """`sent` and `received` count the bytes to and from other ranks, lengths included."""

    def __init__(self, group: Group) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise gw.InputError("call torch.distributed.init_process_group first")
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise gw.InputError("this rank is not a member of the group")
        # NCCL moves only device memory. Messages are made on the host, so gloo is taken if offered.
        backend = str(dist.get_backend(group))
        self.device = torch.device("cpu")
        if "nccl" in backend and "gloo" not in backend:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.sent = self.received = 0
        self._error: Exception | None = None

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Holds back an error from local work until the next `exchange` or `agree`."""
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    def exchange(self, outgoing: Sequence[bytes]) -> list[memoryview]:
        """Sends one message to each rank, this one included, and gives the one from each."""
        return self._swap(outgoing, always=True)

    def gather(self, message: bytes) -> list[memoryview]:
        return self.exchange([message] * self.size)

    def agree(self) -> None:
        """Returns only if no rank has failed."""
        self._swap([b""] * self.size, always=False)

    def _swap(self, outgoing: Sequence[bytes], always: bool) -> list[memoryview]:
        error, self._error = self._error, None
        if error:
            outgoing = [_report(error)] * self.size
        lengths = [len(message) for message in outgoing]
        own = torch.tensor([-n if error else n for n in lengths], device=self.device)
        theirs = torch.empty_like(own)
        dist.all_to_all_single(theirs, own, group=self.group)
        signed = theirs.tolist()
        failed = [rank for rank, n in enumerate(signed) if n < 0]
        coming = [abs(n) for n in signed]
        incoming = self._move(outgoing, lengths, coming) if always or failed else []
        framing = _LENGTH_BYTES * (self.size - 1)
        self.sent += framing + sum(lengths) - lengths[self.rank]
        self.received += framing + sum(coming) - coming[self.rank]
        if failed:
            self._raise({rank: bytes(incoming[rank]) for rank in failed}, error)
        return incoming

    def _move(
        self, outgoing: Sequence[bytes], lengths: list[int], coming: list[int]
    ) -> list[memoryview]:
        joined = torch.from_numpy(np.frombuffer(bytearray().join(outgoing), np.uint8))
        arrived = torch.empty(sum(coming), dtype=torch.uint8, device=self.device)
        dist.all_to_all_single(arrived, joined.to(self.device), coming, lengths, group=self.group)
        return [part.numpy().data for part in torch.split(arrived.cpu(), coming)]

    def _raise(self, reports: dict[int, bytes], own: Exception | None) -> NoReturn:
        """Every rank picks the same report, so that all take the same `except` branch."""
        parsed = {rank: json.loads(report) for rank, report in reports.items()}
        # Overflow is routine under loss scaling, and must not hide a real fault on another rank.
        rank = min(parsed, key=lambda r: (parsed[r]["kind"] == "NonFiniteError", r))
        report = parsed[rank]
        kind = getattr(gw, report["kind"]) if report["kind"] in gw.__all__ else None
        if isinstance(kind, type) and issubclass(kind, gw.GradwireError):
            error = kind(f"rank {rank}: {report['text']}")
        else:
            error = gw.GradwireError(f"rank {rank}: {report['kind']}: {report['text']}")
        if isinstance(error, gw.BudgetError):
            error.minimum = report["minimum"]
        raise error.at(report["tensor"], report["offset"]) from own


def _report(error: Exception) -> bytes:
    ours = isinstance(error, gw.GradwireError)
    fields = {name: getattr(error, name) if ours else None for name in ("tensor", "offset")}
    fields |= {
        "kind": type(error).__name__,
        # gradwire's errors add the tensor and offset to their text, and will do so again.
        "text": Exception.__str__(error) if ours else str(error),
        "minimum": error.minimum if isinstance(error, gw.BudgetError) else 0,
    }
    return json.dumps(fields, default=int).encode()
