"""`Revision`: what a store says of one version of the weights."""

import hashlib
from collections.abc import Mapping
from typing import Any

import gradwire as gw

from . import arrays
from .errors import StoreError
from .layout import Shape
from .manifest import MAX_BYTES, Manifest, read_newest, unpack
from .store import Store, Url, open_store
from .weights import Weights


class Revision:
    """`id` is unique among all stores. A size is in bytes, or None if there is no such thing."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest
        self.number = manifest.newest.number
        self.id = manifest.newest.id
        self.patch_size, self.snapshot_size = manifest.newest.patch, manifest.newest.snapshot

    @property
    def metadata(self) -> dict[str, Any]:
        return self._manifest.metadata

    @property
    def tensors(self) -> dict[str, tuple[Shape, str]]:
        """Each name's shape and dtype."""
        tensors = self._manifest.layout.tensors
        return {name: (t.shape, t.dtype) for t in tensors for name in t.names}

    @property
    def tied(self) -> dict[str, str]:
        """For each name that repeats a tensor, that tensor's first name."""
        return {name: t.name for t in self._manifest.layout.tensors for name in t.names[1:]}

    def matches(self, tensors: Mapping[str, Any]) -> bool:
        """Whether these are the revision's weights, by their checksums."""
        plain = {name: arrays.as_plain(tensor) for name, tensor in tensors.items()}
        try:
            return Weights(plain, self._manifest.layout).equal(self._manifest.newest)
        except gw.MismatchError:
            return False

    def read_files(self) -> dict[str, bytes]:
        """The files that were published with it. Their names are untrusted text."""
        if (files := self._manifest.files) is None:
            return {}
        try:
            data = self._store.read(self._manifest.files_path, MAX_BYTES)
            if hashlib.sha256(data).hexdigest() == files.digest:
                return unpack(data)
        except FileNotFoundError:
            raise StoreError(f"the files of revision {self.number} are no longer kept") from None
        raise StoreError(f"the files of revision {self.number} are damaged")

    def __repr__(self) -> str:
        return f"<Revision {self.number}>"


def latest(url: Url, *, storage_options: Mapping[str, Any] | None = None) -> Revision | None:
    """The newest revision of a store, or None if it has none. No weights are read."""
    store = open_store(url, storage_options)
    manifest = read_newest(store)
    return Revision(store, manifest) if manifest else None
