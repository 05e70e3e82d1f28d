"""Fits the constants of `budget`, and prints them for gradwire/methods/budget/constants.py.

`python -m benchmarks.fit_budget [coder] [forecast]` moves one constant at a time for as long as
that helps. The coder's constants are fitted to the least error at given sizes, and then the
forecasts' to what the coder does. The data is generated, or comes from models that no benchmark
uses.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np

import gradwire as gw
from benchmarks.corpus import load
from benchmarks.timing import relative_error
from gradwire.methods.budget import constants
from gradwire.methods.budget.constants import Constants
from gradwire.methods.budget.ways import Ways

RATES = (0.1, 0.3, 1.0, 3.0)
# Each constant's first move.
CODER = {
    "plain_step": 0.04,
    "plain_price": 0.04,
    "plain_cap": 0.1,
    "trellis_step": 0.02,
    "trellis_price": 0.05,
    "busy_trellis_price": 0.05,
    "trellis_from_bits": 0.1,
    "factor_rounding": 0.03,
    "factor_step": 0.1,
    "factor_noise": 3.0,
    "context_gain": 0.03,
    "class_bits": 0.3,
}
FORECAST = {
    "cell_error": 0.01,
    "low_rate_bits": 0.05,
    "low_rate_error": 0.01,
    "high_rate_bits": 0.05,
    "high_rate_error": 0.005,
}


def matrices() -> Iterator[np.ndarray]:
    rng, shape = np.random.default_rng(0), (512, 640)
    scales = np.outer(rng.lognormal(0, 0.6, shape[0]), rng.lognormal(0, 0.3, shape[1]))
    for noise in rng.standard_normal(shape), rng.standard_t(5, shape):
        yield noise.astype(np.float32)
        yield (noise * scales).astype(np.float32)
    yield from load("fitting").values()


def mean_log_error(data: list[np.ndarray]) -> float:
    """Each error is moved to the full size along its own curve, so that rate control adds no
    noise."""
    total = 0.0
    for x in data:
        points = []
        for bits in RATES:
            message = gw.encode(x, f"budget(bits={bits})", threads=1)
            error = relative_error({"": x}, {"": gw.decode(message)})
            points.append((math.log(8 * len(message) / x.size), math.log(error)))
        sizes, errors = np.array(points).T
        total += float(np.sum(errors + np.gradient(errors, sizes) * (np.log(RATES) - sizes)))
    return total / len(data) / len(RATES)


def mean_squared_miss(data: list[np.ndarray]) -> float:
    """Of each message's first forecast, in logarithms. A miss of size counts as the error it
    moves."""
    misses: list[float] = []
    correct = Ways.correct
    for x in data:
        for bits in RATES:
            found = []

            def record(*arguments, found=found):
                found.append(correct(*arguments))
                return found[-1]

            with mock.patch.object(Ways, "correct", record):
                gw.encode(x, f"budget(bits={bits})", threads=1)
            misses += [float(found[0][0][0]) * (1 + 1.4 * bits), float(found[0][1][0])]
    # The square root keeps a few matrices that no constant can mend from deciding.
    return float(np.mean(np.sqrt(np.square(misses) + 0.01)))


def descend(moves: dict[str, float], loss: Callable[[], float], rounds: int) -> None:
    least = loss()
    for number in range(rounds):
        for name, move in moves.items():
            for sign in 1, -1:
                start = constants.FITTED
                while True:
                    kept = constants.FITTED
                    value = round(getattr(kept, name) + sign * move / 2**number, 4)
                    constants.FITTED = kept._replace(**{name: value})
                    if (found := loss()) > least - 1e-4:
                        constants.FITTED = kept
                        break
                    least = found
                if start != constants.FITTED:
                    break
            print(f"{name} = {getattr(constants.FITTED, name)}: loss {least:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", default=["coder", "forecast"])
    parser.add_argument("--rounds", type=int, default=2)
    arguments, data = parser.parse_args(), list(matrices())
    if "coder" in arguments.stages:
        descend(CODER, lambda: mean_log_error(data), arguments.rounds)
    if "forecast" in arguments.stages:
        descend(FORECAST, lambda: mean_squared_miss(data), arguments.rounds)
    for name in Constants._fields:
        print(f"    {name}: float = {getattr(constants.FITTED, name)}")


if __name__ == "__main__":
    main()
