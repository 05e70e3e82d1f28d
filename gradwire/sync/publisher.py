"""`Publisher`: writes a model's weights to a store, as snapshots and the patches between them."""

import hashlib
import os
import secrets
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import gradwire as gw

from .layout import Layout, Shard, checksums, digest, plan_layout
from .log import Log
from .manifest import PATCH, SNAPSHOT, Entry, Files, Manifest, Step, pack
from .parts import Parts, PartWriter
from .ranks import Ranks
from .revision import Revision
from .routes import pruned, snapshot_is_due
from .shards import local_shards
from .store import Progress, Url, open_store

_COPIES = ("device", "host", "store")


@dataclass
class _Call:
    """The arguments of `publish`, once checked."""

    shards: dict[str, Shard]
    values: dict[str, Any]
    metadata: bytes
    files: bytes | None


class _Start(NamedTuple):
    """What the first rank decides for all. `chain` is empty if no patch can be made."""

    entry: Entry
    chain: tuple[Entry, ...]
    snapshot: bool
    every: int


class Publisher:
    """Carries on from the revision that the store has when this is made.

    The store keeps the last `keep` snapshots and the patches since. A snapshot is written when the
    patches since the last cost more than it did, and at least every `snapshot_every` revisions.
    `base=False` makes larger patches, which a `Receiver` can use too. `copy` is where the last
    revision is kept to compare with: on each tensor's "device", on the "host", or only in the
    "store". `group` is the torch process group that publishes together; with DTensors it defaults
    to all processes.
    """

    def __init__(
        self,
        url: Url,
        *,
        keep: int = 2,
        snapshot_every: int = 50,
        base: bool = True,
        copy: str = "device",
        group: Any = None,
        storage_options: Mapping[str, Any] | None = None,
        temp_dir: Url | None = None,
        progress: Progress | None = None,
        threads: int | None = None,
    ) -> None:
        for name, count in ("keep", keep), ("snapshot_every", snapshot_every):
            if type(count) is not int or count < 1:
                raise gw.InputError(f"{name} must be a whole number from 1 up, not {count!r}")
        if not isinstance(base, bool):
            raise gw.InputError(f"base must be True or False, not {type(base).__name__}")
        if copy not in _COPIES:
            raise gw.InputError(f"copy must be one of {', '.join(_COPIES)}, not {copy!r}")
        if temp_dir is not None and not os.path.isdir(temp_dir):
            raise gw.InputError(f"temp_dir is not a folder: {temp_dir!r}")
        gw.encode([], threads=threads)
        self._keep, self._every, self._base = keep, snapshot_every, base
        self._ranks = Ranks(group)
        self._store = open_store(url, storage_options, progress)
        self._log = Log(self._store)
        folder = None if temp_dir is None else os.fspath(temp_dir)
        self._writer = PartWriter(self._store, copy, folder, threads)
        # The layout, each part's rank, and a digest of what each rank held when they were planned.
        self._layout = Layout(())
        self._owners: list[int] = []
        self._planned_for: list[bytes] = []
        self._lock = threading.Lock()

    @property
    def last(self) -> Revision | None:
        """The revision that was published last. In a group, only the first rank knows it."""
        manifest = None if self._ranks.rank else self._log.manifest
        return Revision(self._store, manifest) if manifest else None

    def publish(
        self,
        tensors: Mapping[str, Any],
        metadata: Mapping[str, Any] | None = None,
        *,
        files: Mapping[str, bytes] | None = None,
        snapshot: bool = False,
    ) -> int:
        """Gives the new revision's number. The tensors may be changed once it has returned.

        `files`, such as a model's config, go with the revision. `snapshot` asks for one now. In a
        group every rank must call this, and the first one's metadata and files count.
        """
        with self._lock:
            if self._ranks.group is None and isinstance(tensors, Mapping):
                tensors = dict(tensors)
                self._ranks = Ranks.of(tensors.values())
            ranks, calls = self._ranks, []

            def check() -> bytes:
                calls.append(_checked(tensors, metadata, files))
                return hashlib.sha256(repr(calls[0].shards).encode()).digest()

            held = ranks.each(check)
            (call,) = calls
            if held != self._planned_for:
                self._writer.forget()
                self._layout, self._owners = plan_layout(ranks.each(lambda: call.shards))
                self._planned_for = held
            parts = self._own_parts(call)
            entry = self._write(ranks.first(lambda: self._begin(snapshot)), parts)
            ranks.first(lambda: self._commit(entry, call))
            ranks.each(lambda: self._writer.keep(entry.id, parts))
            return entry.number

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot copy or pickle a Publisher: a store has only one")

    def _own_parts(self, call: _Call) -> Parts:
        def view(name: str, part: int) -> Any:
            local = call.shards[name].box
            assert local
            return self._layout.parts[part][name].box.of(call.values[name], local.start)

        mine = [part for part, rank in enumerate(self._owners) if rank == self._ranks.rank]
        return {
            part: {name: view(name, part) for name in self._layout.parts[part]} for part in mine
        }

    def _begin(self, snapshot: bool) -> _Start:
        self._log.check()
        last = self._log.manifest
        chain = last.chain if last and last.layout.text == self._layout.text else ()
        entry = Entry(self._log.number + 1, secrets.token_hex(8), "", None, None, self._base)
        # A receiver cannot get past patches that need a base.
        switched = bool(chain) and chain[-1].base and not self._base
        return _Start(entry, chain, snapshot or switched or not self._log.is_intact(), self._every)

    def _write(self, start: _Start, parts: Parts) -> Entry:
        """Writes every rank's parts, and gives the entry that describes them."""
        entry, chain, ranks = start.entry, start.chain, self._ranks
        if chain:
            step = Step(PATCH, entry.id, chain[-1].id, entry.base)
            sizes = ranks.each(lambda: self._writer.write_patch(step, parts, self._layout, chain))
            if None not in sizes:
                entry = replace(entry, patch=sum(size or 0 for size in sizes))
        if (
            start.snapshot
            or entry.patch is None
            or snapshot_is_due(chain, entry.patch, start.every)
        ):
            whole = Step(SNAPSHOT, entry.id)
            size = sum(ranks.each(lambda: self._writer.write_snapshot(whole, parts)))
            entry = replace(entry, snapshot=size)
        sums = ranks.each(lambda: {part: checksums(cells) for part, cells in parts.items()})
        return replace(entry, digest=digest(sums[r][part] for part, r in enumerate(self._owners)))

    def _commit(self, entry: Entry, call: _Call) -> None:
        last, files = self._log.manifest, None
        if call.files is not None:
            files = Files(entry.number, hashlib.sha256(call.files).hexdigest())
            # With each snapshot too, so that they are never pruned.
            if entry.snapshot is None and last and last.files and last.files.digest == files.digest:
                files = last.files
            else:
                self._store.write(f"{entry.folder}/files.gw", call.files)
        history = pruned((*(last.history if last else ()), entry), self._keep)
        series = last.series if last else entry.token
        self._log.commit(Manifest(series, history, self._layout, call.metadata, files))
        self._log.clean()


def _checked(
    tensors: Mapping[str, Any],
    metadata: Mapping[str, Any] | None,
    files: Mapping[str, bytes] | None,
) -> _Call:
    if not isinstance(tensors, Mapping):
        why = f"tensors must be a mapping, such as a state_dict(), not {type(tensors).__name__}"
        raise gw.InputError(why)
    if files is not None and not (
        isinstance(files, Mapping)
        and all(isinstance(name, str) and isinstance(data, bytes) for name, data in files.items())
    ):
        raise gw.InputError("files must map names to bytes")
    packed = pack(dict(sorted(files.items()))) if files else None
    return _Call(*local_shards(tensors), gw.encode({}, metadata=metadata), packed)
