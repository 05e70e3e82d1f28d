"""The source of every choice in one message."""

import math
import random
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


class Dice(random.Random):
    """`random.Random` with cheaper draws, and draws that favour the edges."""

    version = 1  # Of this message.
    coders: Sequence[int] = ()  # Those that this message may use.

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def pick(self, *options: T) -> T:
        return options[int(self.random() * len(options))]

    def between(self, low: int, high: int) -> int:
        """Draw evenly, ends included. The range must be well below 2^53."""
        return low + int(self.random() * (high - low + 1))

    def edgy(self, low: int, high: int) -> int:
        """Draw like `between`, but give one of the ends half the time."""
        return self.pick(low, high) if self.chance(0.5) else self.between(low, high)

    def divisor(self, n: int) -> int:
        small = self.pick(*(k for k in range(1, math.isqrt(n) + 1) if n % k == 0))
        return self.pick(small, n // small)

    def seed64(self) -> int:
        return self.getrandbits(64) if self.chance(0.8) else self.pick(0, 1, 2**32, 2**64 - 1)

    def symbols(self, n: int, width: int) -> list[int]:
        """Draw `n` integers below 2^width, in one of the patterns that coders treat differently."""
        bits, top = self.getrandbits, (1 << width) - 1
        pattern = self.random()
        if pattern < 0.3:
            return [bits(width) for _ in range(n)]
        if pattern < 0.5:  # Every magnitude alike.
            return [bits(int(self.random() * (width + 1))) for _ in range(n)]
        if pattern < 0.7:  # Peaked at zero, as quantised gradients are.
            mean = 2.0 ** self.between(0, min(width, 6))
            return [min(int(self.expovariate(1) * mean), top) for _ in range(n)]
        if pattern < 0.85:  # Constant, perhaps with outliers.
            usual, rate = self.pick(0, top, bits(width)), self.pick(0.0, 0.02, 0.2)
            return [bits(width) if self.random() < rate else usual for _ in range(n)]
        return self.choices([0, top, top >> 1, top - (top >> 1), max(top - 1, 0), bits(width)], k=n)
