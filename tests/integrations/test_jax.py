"""Real JAX arrays on four CPU devices, with and without torch in the process."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import copy, pickle
import jax, numpy as np, gradwire as gw
from jax.sharding import Mesh, NamedSharding, PartitionSpec

assert jax.device_count() == 4
mesh = Mesh(np.array(jax.devices()), ("rows",))
places = [NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["rows"], [None, "rows"], [])]
for dtype in np.float32, jax.numpy.bfloat16:
    host = np.arange(32).reshape(8, 4).astype(dtype)
    for place in [*places, jax.devices()[2]]:
        x, data = jax.device_put(host, place), gw.encode(host)
        assert gw.encode(x) == data
        assert gw.encode(host, base=x) == gw.encode(host, base=host)

        total = gw.Accumulator(x)
        total.add(data)
        decoder = copy.deepcopy(gw.Decoder(like=x))
        for back in gw.decode(data, like=x), copy.deepcopy(total).mean(), decoder.feed(data)[0]:
            assert back.sharding == x.sharding and gw.encode(back) == data
        assert gw.encode(pickle.loads(pickle.dumps(total)).mean()) == data

        entries = gw.decode(gw.encode(x, "topk(k=3)"), like=x, dense=False)
        assert isinstance(entries.values, jax.Array)
        assert entries.indices.tolist() == entries.values.tolist() == [29, 30, 31]
        assert entries.to_dense().sum() == 90

        try:
            gw.decode(data, out=x)
        except gw.InputError as error:
            assert "writable" in str(error)
        else:
            raise AssertionError("JAX arrays cannot be written")

# Without x64, JAX would round this sum to infinity.
x = jax.numpy.full(3, 3e38)
total = gw.Accumulator(x)
total.add(gw.encode(x), weight=4)
assert (total.mean() == x).all()
try:
    total.sum()
except gw.InputError as error:
    assert "float64" in str(error)
else:
    raise AssertionError("the sum does not fit float32")
"""


@pytest.mark.parametrize("first", ["", "import torch"])
def test_arrays_on_several_devices(first):
    pytest.importorskip("jax")
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", first + PROGRAM]
    run = subprocess.run(command, env=os.environ | flags, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
