"""Section 11: the reader's limits, and the two that the format fixes (section 2)."""

from dataclasses import dataclass

MAX_ENTRIES = 2**22
MAX_SPAN = 2**24


@dataclass(frozen=True)
class Limits:
    max_bytes: int = 2**32
    max_record_bytes: int = 2**24
    max_tensors: int = 2**17
    max_rank: int = 32
    max_layers: int = 8
    max_factor_rank: int = 256
    max_name_bytes: int = 1024
    max_metadata_bytes: int = 2**16
