from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

BEST_LEVEL: int

def use_level(level: int, /) -> None: ...
def call_exactly(function: Callable[[], _T], /) -> _T: ...

# Every other name is a kernel of c/kernels.def.
def __getattr__(name: str) -> Callable[..., int]: ...
