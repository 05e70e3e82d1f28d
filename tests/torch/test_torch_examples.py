import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from gloo_ranks import LOOPBACK

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["ddp", "diloco"])
def test_an_example_learns_under_torchrun(name):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    with subprocess.Popen(
        [*torchrun, "--local-addr=127.0.0.1", EXAMPLES / f"{name}.py"],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=200)[0]
        except subprocess.TimeoutExpired:
            # torchrun stops its workers on this signal, and would orphan them if killed.
            process.send_signal(signal.SIGTERM)
            raise
    assert process.returncode == 0
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 2
    assert int(re.search(r"(\d+) times fewer", output)[1]) >= 64
