"""Write every target's seeds under a folder: python -m fuzz.corpus FOLDER."""

import hashlib
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from .kernels.seeds import record
from .targets import NAMES


def _write(folder: Path, seeds: Iterable[bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        (folder / hashlib.sha1(seed).hexdigest()).write_bytes(seed)


if __name__ == "__main__":
    for name in NAMES:
        _write(Path(sys.argv[1], name), import_module(f"fuzz.targets.{name}").seeds())
    for name, calls in record().items():
        _write(Path(sys.argv[1], name), calls)
