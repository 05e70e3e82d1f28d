"""Exact weight patches: size and speed beside the layouts that RL stacks ship, on one thread."""

import tracemalloc
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np
import zstandard

import gradwire as gw
from benchmarks.corpus import Tensors, cached_path
from benchmarks.timing import best_of_turns, print_table

_SHARES = (1e-4, 1e-3, 1e-2, 0.1, 0.5, 1)
_ZSTD = zstandard.ZstdCompressor(level=1)


def snapshot(step: int, name: str = "patch") -> Tensors:
    with np.load(cached_path(name)) as archive:
        keys = [key for key in archive.files if key.startswith(f"{step}/")]
        return {key.partition("/")[2]: archive[key].astype(ml_dtypes.bfloat16) for key in keys}


def _bits(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}").ravel()


def _pairs(old: Tensors, new: Tensors) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return ((_bits(old[name]), _bits(new[name])) for name in new)


def _changed(old: Tensors, new: Tensors) -> int:
    return sum(np.count_nonzero(before != after) for before, after in _pairs(old, new))


def _xor(old: Tensors, new: Tensors) -> list[bytes]:
    return [_ZSTD.compress(before ^ after) for before, after in _pairs(old, new)]


def _apply_xor(frames: list[bytes], weights: Tensors) -> None:
    decompressor = zstandard.ZstdDecompressor()
    for frame, x in zip(frames, weights.values(), strict=True):
        bits = _bits(x)
        bits ^= np.frombuffer(decompressor.decompress(frame), bits.dtype)


def _gaps(old: Tensors, new: Tensors, xor: bool) -> list[bytes]:
    """16-bit gaps, or 32-bit ones for a tensor that needs them, and then the values."""
    frames = []
    for before, after in _pairs(old, new):
        places = np.flatnonzero(before != after)
        gaps = np.diff(places, prepend=0)
        gaps = gaps.astype("u4" if gaps.max(initial=0) >> 16 else "u2")
        values = after[places] ^ before[places] if xor else after[places]
        frames += [_ZSTD.compress(gaps.tobytes() + values.tobytes())] if places.size else []
    return frames


def _entropy_bytes(old: Tensors, new: Tensors) -> float:
    """Of each element's change in bits, zero included, given the exponent of its base, with one
    distribution for the whole set. No header or table is counted."""

    def bits(symbols: np.ndarray) -> float:
        counts = np.bincount(symbols)
        counts = counts[counts > 0]
        return float(-counts @ np.log2(counts / symbols.size))

    before, after = map(np.concatenate, zip(*_pairs(old, new), strict=True))
    exponents = (before >> 7 & 255).astype("u4")
    return (bits(exponents << 16 | (after - before)) - bits(exponents)) / 8


def _encoders(old: Tensors, new: Tensors) -> dict[str, Callable[[], list[bytes]]]:
    def ours(**options: object) -> Callable[[], list[bytes]]:
        return lambda: [gw.encode(new, base=old, threads=1, **options)]

    return {
        "XOR, zstd level 1": lambda: _xor(old, new),
        "gaps and new values, zstd level 1": lambda: _gaps(old, new, xor=False),
        "gaps and XORs, zstd level 1": lambda: _gaps(old, new, xor=True),
        "gradwire, format 1": ours(),
        "gradwire, `version=2`": ours(version=2),
        "gradwire, `follows=`": ours(follows="23"),
    }


def _print_layouts(name: str, rounds: int) -> None:
    new, olds = snapshot(24, name), (snapshot(23, name), snapshot(20, name))
    counts = [_changed(old, new) for old in olds]
    made = [{layout: run() for layout, run in _encoders(old, new).items()} for old in olds]
    times = best_of_turns(_encoders(olds[0], new), rounds=rounds)
    applied = _apply_times(olds[0], new, made[0], rounds)
    rows = [
        [
            layout,
            *(f"{sum(map(len, own[layout])) / n:.3f}" for own, n in zip(made, counts, strict=True)),
            1000 * seconds,
            1000 * applied[layout] if layout in applied else None,
        ]
        for layout, seconds in times.items()
    ]
    entropies = (_entropy_bytes(old, new) / count for old, count in zip(olds, counts, strict=True))
    rows.append(["entropy given the base's exponent", *entropies, None, None])
    one, four = (f"{count / sum(x.size for x in new.values()):.2%}" for count in counts)
    steps = f"bytes a change, 1 step ({one})", f"4 steps ({four})"
    print_table([name, *steps, "encode, ms", "apply in place, ms"], rows)


def _apply_times(
    old: Tensors, new: Tensors, made: dict[str, list[bytes]], rounds: int
) -> dict[str, float]:
    """The weights are put back before each call, off the clock."""
    weights = {name: x.copy() for name, x in old.items()}

    def restore() -> None:
        for name, x in old.items():
            weights[name][...] = x

    def ours(data: bytes) -> Callable[[], object]:
        return lambda: gw.decode(data, base=weights, out=weights, follows="23", threads=1)

    calls = {name: ours(*frames) for name, frames in made.items() if name.startswith("gradwire")}
    calls["XOR, zstd level 1"] = lambda: _apply_xor(made["XOR, zstd level 1"], weights)
    for call in calls.values():
        restore()
        call()
        assert not _changed(weights, new)
    return best_of_turns(calls, restore, rounds)


def _moved(old: Tensors, share: float, kind: str) -> Tensors:
    """About this share of the elements change: under a small `step` on float32 masters, or at
    random places, by one `unit` in the last place or to `unrelated` values."""
    rng, new = np.random.default_rng(0), {}
    for name, x in old.items():
        chosen = rng.random(x.shape) < share
        if kind == "unit":
            steps = rng.choice([-1, 1], x.size).astype(_bits(x).dtype)
            other = (_bits(x) + steps).view(x.dtype).reshape(x.shape)
        elif kind == "unrelated":
            other = rng.permutation(x.ravel()).reshape(x.shape)
        else:
            wide = x.astype("f4")
            size = float(np.abs(wide).mean() * ml_dtypes.finfo(x.dtype).eps)
            other = (wide + 3 * size * rng.standard_normal(x.shape, "f4")).astype(x.dtype)
        new[name] = np.where(chosen, other, x)
    return new


def _print_beside_format_1() -> None:
    weights, rows = snapshot(23), []
    for dtype in "bfloat16", "float32", "float8_e4m3fn":
        old = {name: x.astype(gw.numpy_dtype(dtype)) for name, x in weights.items()}
        for kind in "step", "unit", "unrelated":
            row: list[object] = [dtype, kind]
            for share in _SHARES:
                new = _moved(old, share, kind)
                second, first = (gw.encode(new, base=old, version=n) for n in (2, 1))
                assert not _changed(gw.decode(second, base=old), new)
                row.append(f"{len(second) / len(first):.3f}")
            rows.append(row)
    print_table(["size over format 1's", "change", *(f"{100 * n:g}%" for n in _SHARES)], rows)


def _print_memory() -> None:
    new, rows = snapshot(24, "patch_whole"), []
    model = sum(x.nbytes for x in new.values())
    for step in 23, 20:
        weights = snapshot(step, "patch_whole")
        count, data = _changed(weights, new), gw.encode(new, base=weights, version=2)
        tracemalloc.start()
        gw.decode(data, base=weights, out=weights, threads=1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert not _changed(weights, new)
        rows.append([24 - step, f"{2 * count / model:.2%}", len(data) / count, peak / model])
    print_table(
        [
            "whole model, steps",
            "changed",
            "bytes for each",
            "extra memory in place, over the model's",
        ],
        rows,
    )


def run() -> None:
    _print_layouts("patch", rounds=30)
    _print_layouts("patch_whole", rounds=5)
    _print_beside_format_1()
    _print_memory()
