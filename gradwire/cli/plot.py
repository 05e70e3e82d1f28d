"""Error against bits, as an image."""

import os
import re
from collections.abc import Sequence
from itertools import cycle

from .benchmark import Measurement
from .errors import Failure, import_optional
from .files import Output
from .text import printable

_FORMATS = ("png", "svg", "pdf")
_NUMBER = re.compile(r"(?<==)\s*[\d.][\d.e%-]*")


class Plot:
    """Checks the target and matplotlib at once, so that a mistake shows before the long work."""

    def __init__(self, path: str, force: bool, keep: Sequence[str | None]) -> None:
        self._format = os.path.splitext(path)[1][1:].lower()
        if self._format not in _FORMATS:
            raise Failure("a plot's name must end in .png, .svg or .pdf", source=path)
        self._output = Output(path, force, keep)
        self._figures = import_optional("matplotlib.figure", "--plot")

    def draw(self, found: Sequence[Measurement], title: str) -> None:
        figure = self._figures.Figure(figsize=(9, 5), layout="constrained")
        axes = figure.subplots()
        # Codecs that differ only in their numbers share a line.
        families: dict[str, list[Measurement]] = {}
        for one in sorted(found, key=lambda one: one.bits_per_value):
            if one.error:
                families.setdefault(_NUMBER.sub("*", one.codec), []).append(one)
        for members, marker in zip(families.values(), cycle("osD^vPX<>")):
            bits, errors = [one.bits_per_value for one in members], [one.error for one in members]
            axes.plot(bits, errors, marker=marker, label=_label(members))
        # A logarithmic axis has no place for an error of zero.
        exact = [one for one in found if not one.error]
        for one, style in zip(exact, cycle((":", "--", "-."))):
            axes.axvline(one.bits_per_value, c="gray", ls=style, label=f"{one.codec}: exact")
        axes.set(xscale="log", yscale="log", xlabel="bits a value, headers included")
        axes.set_ylabel("relative squared error")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_title(printable(title).encode("ascii", "backslashreplace").decode(), parse_math=0)
        axes.grid(alpha=0.3)
        axes.legend(loc="lower left", fontsize="small")
        with self._output.open(seekable=True) as file:
            figure.savefig(file, format=self._format, dpi=120)


def _label(members: Sequence[Measurement]) -> str:
    """The codec, with a range for each number that varies."""
    lasts = iter(_NUMBER.findall(members[-1].codec))

    def spread(first: re.Match[str]) -> str:
        last = next(lasts)
        return first[0] if first[0] == last else f"{first[0]} to {last}"

    return _NUMBER.sub(spread, members[0].codec)
