"""The runs of an `Encoder` that the release saved half way, and then carried on."""

from dataclasses import asdict

import ml_dtypes
import numpy as np

import gradwire as gw

from .common import TOPK, digest, gradient, noise

SAVED_AT, STEPS = 3, 6


def mixed(step):
    return {
        "w": gradient(f"w{step}", 16, 24),
        "double": noise(f"double{step}", 40).astype(np.float64),
        "narrow": noise(f"narrow{step}", 40).astype(ml_dtypes.bfloat16),
        "count": np.array(step),
    }


def listed(step):
    return [noise(f"first{step}", 100), noise(f"second{step}", 5, 8)]


def sparse(step):
    indices = (np.arange(60) * 37 + step * 370) % 4001
    return {"rows": gw.Sparse(indices, noise(f"rows{step}", 60), (100, 50))}


def matrix(step):
    return {"w": gradient(f"w{step}")}


# Each run's inputs, codec and options.
REPEATABLE = {
    "dense": (mixed, TOPK, {}),
    "list": (listed, "topk(k=4)", {"decay": 0.5}),
    "sparse": (sparse, TOPK, {}),
    "random": (listed, "randk(ratio=0.25)", {}),
    "schedule": (mixed, lambda step: "raw" if step == 4 else TOPK, {}),
    "no-feedback": (mixed, TOPK, {"error_feedback": False}),
}
# These keep warm starts, and their bytes differ between machines and versions.
WARM = {"budget": (matrix, "budget(bits=2)", {}), "lowrank": (matrix, "lowrank(rank=2)", {})}


def summary(encoder):
    return {
        "step": encoder.step,
        "residuals": {key: digest(one) for key, one in encoder.residuals.items()},
        "last": asdict(encoder.stats.last),
        "total": asdict(encoder.stats.total),
    }


def carry_on(encoder, inputs):
    sent = [digest(gw.decode(encoder.encode(inputs(step)))) for step in range(SAVED_AT, STEPS)]
    return {"sent": sent, "residuals": summary(encoder)["residuals"]}
