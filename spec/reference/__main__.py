"""Serve the conformance protocol on standard input and output."""

import json
import sys

from .protocol import answer

if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(answer(line)), flush=True)
