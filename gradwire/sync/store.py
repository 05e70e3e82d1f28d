"""A place that holds files: a folder, or anything that fsspec opens.

Every path given here is made by this package from numbers and hex tokens. Names that a listing
gives are only ever matched against a pattern.
"""

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, Any

import gradwire as gw

from .errors import StoreError

Url = str | os.PathLike[str]
Progress = Callable[[int], object]

_PROTOCOL = re.compile(r"[A-Za-z][A-Za-z0-9+._-]+(://|::)")


class Store(ABC):
    """`progress` is told of the bytes that are read and written."""

    progress: Progress | None = None
    _chunk_bytes = 1 << 20

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """What a folder holds now. One that does not exist is empty."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Removes a file or a whole folder, if it is there."""

    @abstractmethod
    def _open(self, path: str) -> AbstractContextManager[IO[bytes]]: ...

    @abstractmethod
    def _write(self, path: str, data: bytes, exclusive: bool) -> None: ...

    def write(self, path: str, data: bytes, *, exclusive: bool = False) -> None:
        """`exclusive` raises `FileExistsError` for a path that is taken, if the store can tell."""
        self._write(path, data, exclusive)
        if self.progress:
            self.progress(len(data))

    def chunks(self, path: str, most: int) -> Iterator[bytes]:
        with self._open(path) as file:
            left = most
            while chunk := file.read(min(self._chunk_bytes, left + 1)):
                if (left := left - len(chunk)) < 0:
                    raise StoreError(f"{path} is larger than the {most:,} bytes that it can need")
                if self.progress:
                    self.progress(len(chunk))
                yield chunk

    def read(self, path: str, most: int) -> bytes:
        return b"".join(self.chunks(path, most))

    def starts_with(self, path: str, prefix: bytes) -> bool:
        with self._open(path) as file:
            return file.read(len(prefix)) == prefix


class Folder(Store):
    def __init__(self, root: str) -> None:
        self._root = os.path.abspath(os.path.expanduser(root))

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(os.path.join(self._root, folder))
        except FileNotFoundError:
            return []

    def remove(self, path: str) -> None:
        path = os.path.join(self._root, path)
        with suppress(FileNotFoundError):
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            else:
                os.unlink(path)

    def _open(self, path: str) -> IO[bytes]:
        full = os.path.join(self._root, path)
        # Opening a pipe would wait for ever.
        if os.path.exists(full) and not os.path.isfile(full):
            raise StoreError(f"{path} is not a file")
        return open(full, "rb")

    def _write(self, path: str, data: bytes, exclusive: bool) -> None:
        path = os.path.join(self._root, path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with gw.AtomicFile(path, overwrite=not exclusive) as file:
            file.write(data)


class FileSystem(Store):
    # Each read is a request.
    _chunk_bytes = 8 << 20

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        try:
            from fsspec.core import url_to_fs
        except ImportError:
            raise gw.InputError("a URL needs fsspec: install gradwire's extra `sync`") from None
        try:
            self._fs, root = url_to_fs(url, **{"use_listings_cache": False, **options})
        except (ImportError, ValueError) as error:
            raise gw.InputError(f"fsspec cannot open this URL: {error}") from error
        self._root = root.rstrip("/")

    def names(self, folder: str) -> list[str]:
        try:
            with _as_os_errors():
                paths = self._fs.ls(f"{self._root}/{folder}", detail=False)
        except FileNotFoundError:
            return []
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError), _as_os_errors():
            self._fs.rm(f"{self._root}/{path}", recursive=True)

    @contextmanager
    def _open(self, path: str) -> Iterator[IO[bytes]]:
        path = f"{self._root}/{path}"
        with _as_os_errors(), self._fs.open(path, "rb", cache_type="none") as file:
            yield file

    def _write(self, path: str, data: bytes, exclusive: bool) -> None:
        path, mode = f"{self._root}/{path}", "create" if exclusive else "overwrite"
        with _as_os_errors():
            try:
                self._fs.pipe_file(path, data, mode=mode)
            except FileNotFoundError:
                # Only some stores have folders.
                self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
                self._fs.pipe_file(path, data, mode=mode)


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Each client has errors of its own, as for a lost connection or missing credentials."""
    try:
        yield
    except (OSError, MemoryError, gw.GradwireError):
        raise
    except Exception as error:
        raise OSError(f"the store failed: {type(error).__name__}: {error}") from error


def open_store(
    url: Url, options: Mapping[str, Any] | None = None, progress: Progress | None = None
) -> Store:
    text = os.fspath(url) if isinstance(url, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise gw.InputError(f"expected the path of a folder or a URL, not {url!r}")
    # fsspec writes a local file in place, where a reader could see half of it.
    path = re.sub(r"^(file|local)://", "", text)
    if isinstance(url, str) and _PROTOCOL.match(path):
        store: Store = FileSystem(text, options or {})
    elif options:
        raise gw.InputError("storage_options are for a URL, and this is a folder")
    else:
        store = Folder(path)
    store.progress = progress
    return store
