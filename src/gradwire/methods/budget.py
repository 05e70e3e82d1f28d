from dataclasses import dataclass

from .stage import Layered


@dataclass(frozen=True, kw_only=True)
class Budget(Layered):
    name = "budget"
