"""A thread that sends while training goes on."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


def background_thread(device: torch.device, name: str) -> ThreadPoolExecutor:
    # A new thread is on GPU 0, and would open a context there just to leave a stream.
    start = (lambda: torch.cuda.set_device(device)) if device.type == "cuda" else None
    return ThreadPoolExecutor(1, name, start)


def in_this_stream(task: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """On any thread, the task's work on a GPU will queue behind what this one has asked for."""
    if device.type != "cuda":
        return task
    stream = torch.cuda.current_stream(device)

    def queued() -> T:
        with torch.cuda.stream(stream):
            return task()

    return queued
