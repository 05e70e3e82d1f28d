"""`GRADWIRE_TEST_KILLS` sets the number of kills, and `pytest -s` shows where they landed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

KILLS = os.environ.get("GRADWIRE_TEST_KILLS", "8")


@pytest.mark.parametrize("victim", ["publisher", "pull"])
def test_every_subscriber_ends_exact_whenever_the_kill_comes(victim, tmp_path):
    here = Path(__file__).parent
    path = os.pathsep.join([str(here.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    done = subprocess.run(
        [sys.executable, here / "kills.py", victim, KILLS, tmp_path],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"{KILLS} kills")
    print(victim, done.stdout)
