from .stage import Layered


class LowRank(Layered):
    name = "lowrank"
