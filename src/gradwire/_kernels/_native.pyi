from collections.abc import Callable

BEST_LEVEL: int

def use_level(level: int, /) -> None: ...

# Every other name is a kernel of c/kernels.def.
def __getattr__(name: str) -> Callable[..., int]: ...
