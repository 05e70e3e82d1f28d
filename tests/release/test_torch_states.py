"""`DeviceEncoder`, the DDP hook and `DiLoCo` resume from the states that the release saved."""

import pytest

torch = pytest.importorskip("torch")

from . import training  # noqa: E402
from .common import squared_error  # noqa: E402
from .training import RUNS, SAVED_AT, STEPS, read  # noqa: E402

EXACT = {"rtol": 0, "atol": 0}
# Where torch adds floats. A residual or a momentum that was lost is a thousand times this.
CLOSE = {"rtol": 0, "atol": 1e-5}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return training.launch("check", tmp_path_factory.mktemp("ranks"))


def weights(summary):
    return {name: summary["model"][name] for name in ("large", "small", "bias", "table.weight")}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_as_it_did_in_the_release(ranks, name):
    for rank, results in enumerate(ranks):
        saved = read(f"{name}-{rank}")
        torch.testing.assert_close(results[name]["loaded"], saved["summary"], **EXACT)
        torch.testing.assert_close(results[name]["after"], saved["after"], **CLOSE)
    torch.testing.assert_close(*(weights(results[name]["after"]) for results in ranks), **EXACT)


@pytest.mark.parametrize("name", ["ddp-budget", "diloco-budget"])
def test_a_run_goes_on_under_budget(ranks, name):
    first, second = (weights(results[name]["budget"]) for results in ranks)
    torch.testing.assert_close(first, second, **EXACT)
    assert squared_error(first, weights(read(f"{name}-0")["after"])) < 0.02


def test_a_device_encoder_goes_on_as_it_did_in_the_release():
    saved, encoder = read("device-encoder"), training.device_encoder()
    encoder.load_state_dict(saved["state"])
    torch.testing.assert_close(training.device_steps(encoder, ()), saved["summary"], **EXACT)
    after = training.device_steps(encoder, range(SAVED_AT, STEPS))
    torch.testing.assert_close(after, saved["after"], **CLOSE)
