"""Weight sync through s3fs, on a real S3 server: SeaweedFS, on loopback.

It needs `weed` on the PATH: `micromamba create -y -p DIR -c conda-forge seaweedfs`.
"""

import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import safetensors.numpy
from sync.conftest import small_parts  # noqa: F401
from sync.test_sync_stores import *  # noqa: F403
from sync_kit import Place, bits

from gradwire.cli import main

HOST, BUCKET = "127.0.0.1", "weights"
KEY, SECRET = "made-up-key", "made-up-secret"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in sockets]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Gives the `storage_options`."""
    if not shutil.which("weed"):
        pytest.fail(__doc__, pytrace=False)
    folder = tmp_path_factory.mktemp("s3")
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = "master", "volume", "filer", "s3"
    flags = [f"{service}.{port}" for service in services for port in ("port", "port.grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    command = [
        *("weed", "server", "-dir=.", "-s3", "-s3.config=s3.json", "-master.telemetry=false"),
        *(f"-ip={HOST}", f"-ip.bind={HOST}", f"-s3.ip.bind={HOST}", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=100MiB"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{flag}={port}" for flag, port in ports.items()),
    ]
    options = {"key": KEY, "secret": SECRET, "endpoint_url": f"http://{HOST}:{ports['s3.port']}"}
    with pytest.MonkeyPatch.context() as patched, open(folder / "log", "wb") as log:
        # Nothing of the machine's own AWS set-up is used, and no metadata address is asked.
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patched.delenv(name)
        patched.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patched.setenv("AWS_CONFIG_FILE", os.devnull)
        patched.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patched.setenv("no_proxy", HOST)
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            wait_for(process, ports["s3.port"], folder / "log")
            Place(f"s3://{BUCKET}", **options).fs.mkdir(BUCKET)
            yield options
        finally:
            process.kill()
            process.wait()


def wait_for(process, port, log):
    deadline = time.monotonic() + 90
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((HOST, port), 1):
            return
        time.sleep(0.1)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}", pytrace=False)


@pytest.fixture
def place(server):
    return Place(f"s3://{BUCKET}/runs/{uuid.uuid4().hex}", **server)


def test_a_part_of_several_requests_arrives(place, monkeypatch):
    monkeypatch.setattr("gradwire.sync.layout._MIN_PART_BYTES", 1 << 30)
    weights = {"w": np.random.default_rng(0).integers(256, size=20 << 20, dtype=np.uint8)}
    place.publisher().publish(weights)
    subscriber = place.subscriber()
    assert (subscriber.update(), bits(subscriber.weights)) == (1, bits(weights))


def test_a_wrong_secret_is_not_taken_for_an_empty_store(place):
    with pytest.raises(PermissionError):
        Place(place.url, **place.options | {"secret": "another"}).subscriber().update()


def test_publish_and_pull(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = [f"--storage-option={key}={value}" for key, value in place.options.items()]
    tensors = {"w": np.arange(10_000, dtype=np.float32)}
    for step in range(3):
        tensors["w"][step] = -1
        safetensors.numpy.save_file(tensors, "in.safetensors")
        assert main(["publish", "in.safetensors", place.url, *options]) == 0
        assert main(["pull", place.url, "out.safetensors", *options]) == 0
        assert bits(safetensors.numpy.load_file("out.safetensors")) == bits(tensors)
    assert place.revisions_with("snapshot") == [1]
