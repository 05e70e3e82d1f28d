"""Models that change a little at each step, and stores to look into and to damage."""

import copy

import fsspec
import ml_dtypes
import numpy as np

from gradwire.sync import Publisher, Receiver, Subscriber, latest


def model(seed=0):
    rng = np.random.default_rng(seed)

    def normal(dtype, *shape):
        return np.asarray(rng.normal(0, 0.02, shape)).astype(dtype)

    return {
        "embedding": normal(ml_dtypes.bfloat16, 300, 64),
        "experts": normal(ml_dtypes.bfloat16, 3, 100, 50),
        "fc.weight": normal(np.float32, 40, 30),
        "fc.bias": normal(np.float16, 7),
        "quantized": (normal(np.float32, 50, 20) * 100).astype(ml_dtypes.float8_e4m3fn),
        "scale": normal(np.float32),
        "count": np.array([2**60 + seed]),
        "empty": np.zeros((0, 3), np.float32),
    }


def train(weights, seed, share=0.01):
    """Changes the last bit of some elements, and of one at least, in place."""
    rng = np.random.default_rng(seed)
    for tensor in {id(tensor): tensor for tensor in weights.values() if tensor.size}.values():
        places = rng.choice(tensor.size, max(int(share * tensor.size), 1), replace=False)
        tensor.reshape(-1).view(np.uint8)[places * tensor.itemsize] ^= 1
    return weights


def history(count, seed=0):
    weights = model(seed)
    return [copy.deepcopy(train(weights, step)) for step in range(count)]


def blank(weights):
    return {name: np.zeros_like(tensor) for name, tensor in weights.items()}


def bits(weights):
    return {name: (t.dtype, t.shape, t.tobytes()) for name, t in weights.items()}


class Engine:
    """Stands for code that keeps the weights itself."""

    def __init__(self):
        self.weights, self.calls, self.fail_at = {}, [], None

    def load(self, name, tensor):
        self._note("tensor")
        self.weights[name] = tensor.copy()

    def change(self, name, indices, values):
        self._note("changes")
        assert indices.dtype == np.int64 and (np.diff(indices) > 0).all()
        self.weights[name].reshape(-1)[indices] = values

    def _note(self, kind):
        self.calls.append(kind)
        if len(self.calls) == self.fail_at:
            raise RuntimeError("the engine is out of memory")


class Place:
    """A store's URL. `read` counts the bytes that followers have taken from it."""

    def __init__(self, url, **options):
        self.url, self.options, self.read = url, options, []
        self.fs, self.root = fsspec.core.url_to_fs(url, use_listings_cache=False, **options)

    def publisher(self, **options):
        return Publisher(self.url, storage_options=self.options, **options)

    def subscriber(self, weights=None, **options):
        options = {"progress": self.read.append, "poll": 0.01} | options
        return Subscriber(self.url, weights, storage_options=self.options, **options)

    def receiver(self, engine, **options):
        return Receiver(
            self.url, engine.load, engine.change, storage_options=self.options, **options
        )

    def latest(self):
        return latest(self.url, storage_options=self.options)

    def files(self, kind="", revision=None):
        found = self.fs.find(self.root)
        folder = "" if revision is None else f"/data/{revision:012}-"
        return [path for path in found if kind in path.rpartition("/")[2] and folder in path]

    def revisions_with(self, kind):
        return sorted({int(path.split("/")[-2][:12]) for path in self.files(kind)})

    def flip(self, path):
        data = bytearray(self.fs.cat_file(path))
        data[len(data) // 2] ^= 4
        self.fs.pipe_file(path, bytes(data))

    def wipe(self):
        self.fs.rm(self.root, recursive=True)
