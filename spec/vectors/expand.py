"""Expand one byte coder's payload from standard input to standard output (format.md, 9.5).

This lends `zstd` and `deflate` to a decoder that has no library for them. The exit status is 1 if
the payload is bad, and 2 if the arguments are wrong or the `zstandard` package is missing.
"""

import argparse
import sys
from pathlib import Path


def main() -> int:
    # Run as a script, this file does not have the repository root on its path.
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from spec.reference.byte_coders import EXPANDERS
    from spec.reference.refusals import Refusal

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coder", choices=sorted(EXPANDERS))
    parser.add_argument("length", type=int, help="the bytes that the payload must expand to")
    arguments = parser.parse_args()
    if not 0 <= arguments.length < sys.maxsize:
        parser.error("length is out of range")
    try:
        data = EXPANDERS[arguments.coder](sys.stdin.buffer.read(), arguments.length)
    except Refusal as refusal:
        if refusal.name == "coder-missing":
            parser.error("zstd needs the zstandard package")
        return 1
    sys.stdout.buffer.write(data)
    return 0


if __name__ == "__main__":
    sys.exit(main())
