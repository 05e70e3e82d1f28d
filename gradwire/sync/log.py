"""A publisher's view of a store: where its revisions end, adding one, and clearing up."""

import re
import warnings

import gradwire as gw

from .errors import ConflictError, StoreError
from .manifest import (
    DATA,
    DATA_NAME,
    MANIFEST_NAME,
    MANIFESTS,
    SNAPSHOT,
    Manifest,
    Step,
    manifest_path,
    newest_number,
    read_manifest,
    read_newest,
)
from .routes import since_snapshot
from .store import Store

# A listing that is taken while a manifest is added must still show one.
_KEPT_MANIFESTS = 3
# What a killed process leaves of an `AtomicFile`.
_TEMPORARY = re.compile(r"\.gradwire-[0-9a-f]+\.tmp")


class Log:
    """It takes over from whatever the store holds when it is made.

    `manifest` is that of revision `number`, or None if there is none that can be built on.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._attempted: Manifest | None = None
        try:
            self.manifest = read_newest(store)
            self.number = self.manifest.newest.number if self.manifest else 0
        except StoreError as error:
            warn(f"starting again from a snapshot, since {error}")
            self.manifest, self.number = None, newest_number(store)

    def check(self) -> None:
        """Raises if the store has a revision that is not this publisher's."""
        number = newest_number(self._store)
        found = self._read(number)
        if found and self._attempted and found.newest.id == self._attempted.newest.id:
            # The write went through, though it was reported as failed.
            self.manifest, self.number = self._attempted, number
        elif not found and number <= self.number:
            # Wiped or damaged. The numbers go on, for the sake of whoever counts them.
            self.manifest = None
        elif not (found and self.manifest and _leads_to(found, self.manifest)):
            raise _conflict(number)

    def is_intact(self) -> bool:
        """Whether the last snapshot still has its files, and the patches since their folders."""
        if self.manifest is None or not (entries := since_snapshot(self.manifest.chain)):
            return False
        folder, step = entries[0].folder, Step(SNAPSHOT, entries[0].id)
        files = {f"{folder}/{name}" for name in self._store.names(folder)}
        whole = all(step.path(part) in files for part in range(len(self.manifest.layout.parts)))
        return whole and {entry.id for entry in entries} <= set(self._store.names(DATA))

    def commit(self, manifest: Manifest) -> None:
        number, data = manifest.newest.number, manifest.to_bytes()
        # Not every store can refuse a name that is taken, so look before and after as well.
        self.check()
        if self.number != number - 1:
            raise StoreError(f"an earlier attempt has become revision {self.number}: try again")
        self._attempted = manifest
        failure: Exception = StoreError(f"the store did not keep {manifest_path(number)}")
        try:
            self._store.write(manifest_path(number), data, exclusive=True)
        except OSError as error:
            # Stores differ in how they refuse, and a request that is repeated meets its own file.
            failure = error
        if (found := self._read(number)) is None:
            raise failure
        if found.newest.id != manifest.newest.id:
            raise _conflict(number)
        self.manifest, self.number = found, number

    def clean(self) -> None:
        """Removes what was pruned, and what publishers left when they were killed."""
        assert self.manifest
        history = self.manifest.history
        kept = {e.id for e in history if e.snapshot is not None or e.patch is not None}
        try:
            for name in self._store.names(MANIFESTS):
                match = MANIFEST_NAME.fullmatch(name)
                if match and int(match[1]) <= self.number - _KEPT_MANIFESTS:
                    self._store.remove(manifest_path(int(match[1])))
                elif _TEMPORARY.fullmatch(name):
                    self._store.remove(f"{MANIFESTS}/{name}")
            for name in self._store.names(DATA):
                match = DATA_NAME.fullmatch(name)
                if match and int(match[1]) <= self.number and name not in kept:
                    self._store.remove(f"{DATA}/{name}")
        except OSError as error:
            warn(f"revision {self.number} is published, but old files are still there: {error}")

    def _read(self, number: int) -> Manifest | None:
        try:
            known = self._attempted if number > self.number else self.manifest
            return read_manifest(self._store, number, known) if number else None
        except (StoreError, FileNotFoundError):
            return None


def warn(text: str) -> None:
    warnings.warn(text, gw.GradwireWarning, stacklevel=2)


def _leads_to(found: Manifest, ours: Manifest) -> bool:
    """Whether it is our newest revision or, from a listing that is out of date, an earlier one."""
    return any(entry.id == found.newest.id for entry in ours.history)


def _conflict(number: int) -> ConflictError:
    why = f"another publisher has written revision {number} to this store"
    return ConflictError(f"{why}: stop it, and make a new Publisher to take over")
