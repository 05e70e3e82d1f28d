"""The sets of tensors that every benchmark runs on.

Each set is built once from a fixed seed and cached as one .npz under $GRADWIRE_CACHE, or
~/.cache/gradwire. `python -m benchmarks.corpus [NAME ...]` builds the named sets, or all of them.
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import builders
from benchmarks.builders import Tensors
from benchmarks.timing import one_thread

SETS = ("lm_grad", "lm_delta", "cnn_grad")
WHOLE_MODEL_SETS = ("whole_grad", "lora_grad", "expert_grad")

_BUILDERS: dict[str, Callable[[], Tensors]] = {
    "lm_grad": builders.language_gradients,
    "lm_delta": builders.language_delta,
    "cnn_grad": builders.image_gradients,
    "lm_grad_large": lambda: builders.language_gradients(accumulate=16),
    "noise": lambda: builders.noise_like(load("lm_grad")),
    "gpt2_whole": lambda: builders.language_gradients(builders.GPT2, prefix=""),
    "fitting": builders.fitting_matrices,
    "whole_grad": builders.classifier_gradients,
    "lora_grad": builders.lora_gradients,
    "adapters": builders.synthetic_adapters,
    "expert_grad": builders.expert_gradients,
    "patch_whole": builders.policy_snapshots,
    "patch": lambda: {key: x for key, x in load("patch_whole").items() if ".h.4." in key},
}
ALL_SETS = tuple(_BUILDERS)


def cache_directory() -> Path:
    """Return the folder for cached sets and curves, creating it if absent."""
    directory = Path(os.environ.get("GRADWIRE_CACHE") or Path.home() / ".cache" / "gradwire")
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def cached_path(name: str) -> Path:
    """Return the file that holds a set, building it on first use."""
    if name not in _BUILDERS:
        raise ValueError(f"expected one of {', '.join(_BUILDERS)}, found {name!r}")
    path = cache_directory() / f"{name}.npz"
    if not path.exists():
        tensors = _BUILDERS[name]()
        # Renaming keeps a concurrent reader from seeing half a file.
        partial = path.with_name(f"{name}.{os.getpid()}.partial.npz")
        np.savez(partial, **tensors)
        partial.replace(path)
    return path


def load(name: str) -> Tensors:
    """Return a set as contiguous float32 arrays."""
    with np.load(cached_path(name)) as archive:
        return {key: np.ascontiguousarray(archive[key], np.float32) for key in archive.files}


def main() -> None:
    parser = argparse.ArgumentParser(description="Build and cache the benchmark sets.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ALL_SETS))
    names = parser.parse_args().names or ALL_SETS
    if unknown := [name for name in names if name not in ALL_SETS]:
        parser.error(f"expected any of {', '.join(ALL_SETS)}, found {', '.join(unknown)}")
    one_thread()  # The order of a threaded sum, and so its last bits, varies with the core count.
    for name in names:
        tensors = load(name)
        values = sum(tensor.size for tensor in tensors.values())
        print(f"{name}: {len(tensors)} tensors, {values:,} values", flush=True)


if __name__ == "__main__":
    main()
