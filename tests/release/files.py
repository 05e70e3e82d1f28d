"""The checkpoints that the release's command line encoded."""

import numpy as np

from .common import gradient, noise

ARRAYS = {"fc.weight": gradient("fc", 8, 12), "fc.bias": noise("bias", 8), "count": np.arange(3)}
MOVED = ARRAYS | {"fc.weight": ARRAYS["fc.weight"] + noise("moved", 8, 12) / 64}
TEXT = {"format": "pt", "note": "kept"}
# Each message, the file that it was made from, and the options.
COMMANDS = {
    "npy": ("one.npy", []),
    "npz": ("arrays.npz", []),
    "safetensors": ("model.safetensors", []),
    "nested": ("nested.pt", []),
    "tensors-only": ("nested.pt", ["--tensors-only"]),
    "difference": (
        "moved.npz",
        ["--base", "arrays.npz", "-c", "affine(bits=4)", "--rule", "*.bias=raw", "--seed", "1"],
    ),
    "per-tensor": ("arrays.npz", ["-c", "budget(bits=12)", "--per-tensor"]),
}


def torch_tensors():
    import torch

    tensors = {name: torch.from_numpy(one) for name, one in ARRAYS.items()}
    return tensors | {"half": tensors["fc.weight"].bfloat16(), "mask": tensors["fc.bias"] > 0}


def nested():
    tensors = torch_tensors()
    group = {"lr": 0.001, "betas": (0.9, 0.999), "fused": None, "amsgrad": False, "params": [0, 1]}
    moments = {0: {"step": tensors["count"][2].clone(), "exp_avg": tensors["fc.bias"] / 2}}
    return {
        "state_dict": tensors,
        "optimizer": {"state": moments, "param_groups": [group]},
        "history": [tensors["fc.bias"] * 2, ("loss", 2.5), [], {}],
        "a/b": tensors["count"] + 1,
        "epoch": 3,
        "name": "naïve",
    }
