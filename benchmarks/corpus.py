"""The sets of tensors that every benchmark runs on.

Each set is built once from a fixed seed and cached as one .npz under $GRADWIRE_CACHE, or
~/.cache/gradwire. Only building needs torch and transformers, so they are imported late.
`python -m benchmarks.corpus [NAME ...]` builds the named sets, or all of them.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.timing import one_thread

if TYPE_CHECKING:
    import torch

Tensors = dict[str, np.ndarray]

SETS = ("lm_grad", "lm_delta", "cnn_grad")

_SEED = 0
_LANGUAGE_MODEL = "distilbert/distilgpt2"
_LANGUAGE_BLOCK = "transformer.h.2."
_ROWS, _TOKENS = 4, 128
_CROPS, _CROP_SIDE = 16, 224
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def cache_directory() -> Path:
    """Return the folder for cached sets and curves, creating it if absent."""
    directory = Path(os.environ.get("GRADWIRE_CACHE") or Path.home() / ".cache" / "gradwire")
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def load(name: str) -> Tensors:
    """Return a set as contiguous float32 arrays, building it on first use."""
    if name not in _BUILDERS:
        raise ValueError(f"expected one of {', '.join(_BUILDERS)}, found {name!r}")
    path = cache_directory() / f"{name}.npz"
    if not path.exists():
        tensors = _BUILDERS[name]()
        # Renaming keeps a concurrent reader from seeing half a file.
        partial = path.with_name(f"{name}.{os.getpid()}.partial.npz")
        np.savez(partial, **tensors)
        partial.replace(path)
    with np.load(path) as archive:
        return {key: np.ascontiguousarray(archive[key], np.float32) for key in archive.files}


def _text_batches(model_name: str) -> Iterator[torch.Tensor]:
    """Yield batches of passages from the Python reference, no passage twice."""
    from pydoc_data.topics import topics

    import torch
    from transformers import AutoTokenizer

    text = "\n".join(topics[key] for key in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(model_name)(text, verbose=False)["input_ids"]
    passages = np.array(tokens[: len(tokens) // _TOKENS * _TOKENS]).reshape(-1, _TOKENS)
    np.random.default_rng(_SEED).shuffle(passages)
    for start in range(0, len(passages) - _ROWS + 1, _ROWS):
        yield torch.from_numpy(passages[start : start + _ROWS])


def _language_model(model_name: str) -> torch.nn.Module:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    torch.manual_seed(_SEED)  # Train mode draws dropout masks.
    return model.train()


def _parameters(model: torch.nn.Module, prefix: str) -> dict[str, torch.Tensor]:
    return {name: value for name, value in model.named_parameters() if name.startswith(prefix)}


def _gradients(model: torch.nn.Module, prefix: str) -> Tensors:
    return {name: value.grad.numpy() for name, value in _parameters(model, prefix).items()}


def _language_gradients(model_name: str, prefix: str, accumulate: int = 1) -> Tensors:
    model = _language_model(model_name)
    batches = _text_batches(model_name)
    for _ in range(accumulate):
        batch = next(batches)
        (model(batch, labels=batch).loss / accumulate).backward()
    return _gradients(model, prefix)


def _language_delta() -> Tensors:
    import torch

    model = _language_model(_LANGUAGE_MODEL)
    kept = _parameters(model, _LANGUAGE_BLOCK)
    before = {name: value.detach().clone() for name, value in kept.items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batches = _text_batches(_LANGUAGE_MODEL)
    for _ in range(15):
        batch = next(batches)
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    return {name: (before[name] - value.detach()).numpy() for name, value in kept.items()}


def _image_crops(generator: np.random.Generator) -> np.ndarray:
    from sklearn.datasets import load_sample_images

    photos = load_sample_images().images
    crops = []
    for index in range(_CROPS):
        photo = photos[index % len(photos)]
        top, left = (generator.integers(side - _CROP_SIDE + 1) for side in photo.shape[:2])
        crops.append(photo[top : top + _CROP_SIDE, left : left + _CROP_SIDE])
    normalized = (np.stack(crops) / 255 - _IMAGENET_MEAN) / _IMAGENET_STD
    return np.ascontiguousarray(normalized.transpose(0, 3, 1, 2), np.float32)


def _image_gradients() -> Tensors:
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").train()
    generator = np.random.default_rng(_SEED)
    pixels = torch.from_numpy(_image_crops(generator))
    # The photos come without labels, so each crop gets a random class.
    labels = torch.from_numpy(generator.integers(model.config.num_labels, size=_CROPS))
    model(pixels, labels=labels).loss.backward()
    return _gradients(model, "resnet.encoder.stages.2.")


def _noise() -> Tensors:
    generator = np.random.default_rng(_SEED)
    return {
        name: generator.standard_normal(tensor.shape, np.float32)
        for name, tensor in load("lm_grad").items()
    }


_BUILDERS: dict[str, Callable[[], Tensors]] = {
    "lm_grad": lambda: _language_gradients(_LANGUAGE_MODEL, _LANGUAGE_BLOCK),
    "lm_delta": _language_delta,
    "cnn_grad": _image_gradients,
    "lm_grad_large": lambda: _language_gradients(_LANGUAGE_MODEL, _LANGUAGE_BLOCK, accumulate=16),
    "noise": _noise,
    "gpt2_whole": lambda: _language_gradients("openai-community/gpt2", prefix=""),
}
ALL_SETS = tuple(_BUILDERS)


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
