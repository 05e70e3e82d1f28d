"""A progress bar on standard error, for work that turns out to be long and has a terminal."""

import shutil
import sys
import threading
import time
from typing import Self

from .text import printable

_DELAY_SECONDS, _REDRAW_SECONDS = 0.5, 0.2
_CELLS = 24


class Progress:
    """A thread draws it, so that the clock runs on through one long call into the library.

    With no `total` there is only the clock.
    """

    def __init__(self, label: str, total: int = 0, quiet: bool = False) -> None:
        self.label, self.total, self.done = label, total, 0
        self._over = threading.Event()
        shown = sys.stderr.isatty() and not quiet
        self._painter = threading.Thread(target=self._paint, daemon=True) if shown else None

    def __enter__(self) -> Self:
        if self._painter:
            self._painter.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._over.set()
        if self._painter:
            self._painter.join()

    def _paint(self) -> None:
        start = time.monotonic()
        if self._over.wait(_DELAY_SECONDS):
            return
        while not self._over.is_set():
            line = f"{time.monotonic() - start:3.0f} s  {printable(self.label)}"
            if self.total:
                share = min(self.done / self.total, 1)
                line = f"[{'#' * int(share * _CELLS):-<{_CELLS}}] {share:4.0%} {line}"
            # A line that wrapped could not be drawn over.
            self._draw(line[: shutil.get_terminal_size().columns - 1])
            self._over.wait(_REDRAW_SECONDS)
        self._draw("")

    @staticmethod
    def _draw(line: str) -> None:
        print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
