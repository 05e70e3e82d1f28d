"""Starting gloo ranks on loopback, and remembering their results between invocations."""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.multiprocessing

from benchmarks.corpus import cache_directory
from benchmarks.timing import one_thread

IMAGES = Path(__file__).parents[2] / "docs" / "images"


def results(work: Callable[[Any], Any], jobs: list[Any], ranks: int, fresh: bool) -> list[Any]:
    """What `work(job)` gives on rank 0, for each job. Known results are not run again."""
    missing = [job for job in jobs if fresh or not _path(job).exists()]
    if missing:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        with tempfile.TemporaryDirectory() as folder:
            arguments = ranks, f"file://{folder}/store", work, missing
            torch.multiprocessing.spawn(_rank, arguments, ranks)
    return [json.loads(_path(job).read_text()) for job in jobs]


def _path(job: object) -> Path:
    return cache_directory() / f"training-{sha256(repr(job).encode()).hexdigest()[:16]}.json"


def _rank(rank: int, ranks: int, store: str, work: Callable[[Any], Any], jobs: list[Any]) -> None:
    one_thread()
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    for job in jobs:
        result = work(job)
        if rank == 0:
            partial = _path(job).with_suffix(".partial")
            partial.write_text(json.dumps(result))
            partial.replace(_path(job))
    dist.destroy_process_group()
