"""A progress bar on standard error, for work that turns out to be long and has a terminal."""

import sys
import threading
from typing import Self

from .text import printable

_DELAY_SECONDS, _REDRAW_SECONDS = 0.5, 0.2
_BAR, _CLOCK = "{l_bar}{bar}| {elapsed}<{remaining}", "{desc}: {elapsed}"


class Progress(threading.Thread):
    """A thread that shows `done` of `total`, so that the clock runs on through one long call."""

    def __init__(self, label: str, total: int = 0, quiet: bool = False) -> None:
        super().__init__(daemon=True)
        self.label, self.total, self.done = label, total, 0
        self._shown, self._finished = sys.stderr.isatty() and not quiet, threading.Event()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._finished.set()
        self.join()

    def run(self) -> None:
        if not self._shown or self._finished.wait(_DELAY_SECONDS):
            return
        from tqdm import tqdm  # Here, so that a short command does not pay for the import.

        with tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True) as bar:
            while not self._finished.wait(_REDRAW_SECONDS):
                bar.bar_format = _BAR if self.total else _CLOCK
                bar.n, bar.total = min(self.done, self.total), self.total
                bar.set_description_str(printable(self.label))
