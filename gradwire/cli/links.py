"""A link's speed, as people write it."""

import argparse
import re

_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_SPEED = re.compile(
    r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*((?i:[kmg]i|[kmgt]|))((?i:bits?|bytes?)|[bB])(?i:/s|/sec|ps)?"
)


def bits_per_second(text: str) -> float:
    found = _SPEED.fullmatch(text.strip())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"expected a speed like 100Mbit or 12MB/s, not {text!r}")
    number, prefix, unit = found.groups()
    # A lone b or B tells bits from bytes only if the writer minded case, as in Mb/s or MB/s.
    if len(unit) == 1 and (
        text.endswith("PS") or (prefix.islower() and unit == "b" and "bps" not in text)
    ):
        raise argparse.ArgumentTypeError(f"{text!r} could be bits or bytes: spell the unit out")
    in_bytes = unit == "B" or unit.lower().startswith("byte")
    return float(number) * _PREFIXES[prefix.lower()] * (8 if in_bytes else 1)
