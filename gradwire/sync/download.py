"""Snapshots and patches, copied out of the store and checked, so that pruning cannot reach them."""

import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile
from typing import Any

import gradwire as gw

from .errors import StoreError
from .layout import Layout
from .manifest import SNAPSHOT, Step
from .store import Store

_TRANSFERS = 4
_IN_MEMORY_BYTES = 1 << 18
_FEED_BYTES = 1 << 20
# For messages whose tensors are known to be those of the layout, which has limits of its own.
LIMITS = gw.Limits(max_bytes=1 << 62, max_tensors=1 << 31, max_rank=64, max_name_bytes=1 << 20)


class BadStep(Exception):
    """A snapshot or a patch cannot be used, though another route may serve."""

    def __init__(self, step: Step, why: object) -> None:
        super().__init__(f"the {step.kind} of revision {int(step.id[:12])} cannot be used: {why}")
        self.step = step


@contextmanager
def blaming(step: Step) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise BadStep(step, "a file is missing") from None
    except gw.DecodeError as error:
        raise BadStep(step, error) from error


class Download:
    """Some parts of one step, in a temporary file that has no name and so is never left behind."""

    def __init__(
        self,
        store: Store,
        layout: Layout,
        step: Step,
        parts: Sequence[int],
        temp_dir: str | None,
        threads: int | None,
    ) -> None:
        self.step, self._layout, self._threads = step, layout, threads
        self._file = SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=temp_dir)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        pool = ThreadPoolExecutor(_TRANSFERS)
        try:
            with blaming(step):
                extents = pool.map(lambda part: self._copy(store, part), parts)
                self._extents = dict(zip(parts, extents, strict=True))
                for part in parts:
                    self._check(part)
        finally:
            pool.shutdown(cancel_futures=True)

    def read(self, part: int) -> bytes:
        return b"".join(self._read(at, size) for at, size in self._extents[part])

    def decode(self, part: int, **options: Any) -> dict[str, Any]:
        with blaming(self.step):
            decoder = gw.Decoder(limits=LIMITS, threads=self._threads, **options)
            tensors: dict[Any, Any] = decoder.feed(self.read(part))
            decoder.close()
        return tensors

    def stream(self, part: int) -> Iterator[Any]:
        """The cells of a snapshot's part, in memory for one or two."""
        with blaming(self.step):
            decoder = gw.Decoder(limits=LIMITS, threads=self._threads)
            for start, size in self._extents[part]:
                for at in range(start, start + size, _FEED_BYTES):
                    chunk = self._read(at, min(_FEED_BYTES, start + size - at))
                    yield from decoder.feed(chunk).values()
            decoder.close()

    def patch(self, part: int, base: Mapping[str, Any] | None) -> gw.Patch:
        with blaming(self.step):
            data, follows = self.read(part), self.step.follows
            return gw.Patch(data, base, follows=follows, limits=LIMITS, threads=self._threads)

    def _read(self, at: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(at)
            return self._file.read(size)

    def _copy(self, store: Store, part: int) -> list[tuple[int, int]]:
        headers = sum(len(name) * 4 + 1024 for name in self._layout.parts[part])
        most = 4 * self._layout.part_size(part) + headers + 1024
        extents = []
        for chunk in store.chunks(self.step.path(part), most):
            with self._lock:
                extents.append((self._file.seek(0, 2), self._file.write(chunk)))
        return extents

    def _check(self, part: int) -> None:
        info = gw.inspect(self.read(part), limits=LIMITS)
        cells = self._layout.parts[part].items()
        expected = [(name, box.shape, tensor.dtype) for name, (tensor, box) in cells]
        if (
            info.metadata != self.step.label(part)
            or [(tensor.name, tensor.shape, tensor.dtype) for tensor in info.tensors] != expected
        ):
            raise StoreError(f"{self.step.path(part)} is not the file that belongs there")


def rebuild(
    downloads: Iterable[Download], part: int, cells: dict[str, Any] | None = None
) -> dict[str, Any]:
    """A part's cells at the end of a route. With no snapshot, it patches `cells` in place."""
    for download in downloads:
        if download.step.kind == SNAPSHOT:
            cells = download.decode(part)
        else:
            download.patch(part, cells).apply()
    assert cells is not None
    return cells
