"""A checksum of the C sources, which the build records so that a stale one can be noticed.

The build loads this file by its path, so it imports nothing of the package.
"""

import os
import zlib


def checksum(folder: str, start: int = 0) -> int:
    """Every import from a clone runs this, so it avoids the cost of pathlib and file objects."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_dir():
            start = checksum(entry.path, start)
        elif entry.name.endswith((".c", ".h")) and not entry.name.startswith("."):
            file = os.open(entry.path, os.O_RDONLY)
            try:
                while data := os.read(file, 1 << 16):
                    start = zlib.crc32(data, start)
            finally:
                os.close(file)
    return start
