"""Settings that make every run the same: fixed Hypothesis examples, and one BLAS thread."""

import os
from types import SimpleNamespace

for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=40, **_COMMON)
# `pytest --hypothesis-profile=thorough` searches afresh, for much longer.
settings.register_profile("thorough", derandomize=False, max_examples=1000, **_COMMON)
settings.load_profile("quick")


def pytest_configure(config):
    # An overflow that the library means to happen must not reach its caller as a warning.
    config.addinivalue_line("filterwarnings", "error::RuntimeWarning:(gradwire|numpy)")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def registries():
    """Forgets the coders and methods that a test registers."""
    from gradwire.format.coders.registry import _coders
    from gradwire.methods.parsing import METHODS
    from gradwire.methods.stage import parse_codec

    saved = [(registry, dict(registry)) for registry in (_coders, METHODS)]
    yield SimpleNamespace(coders=_coders)
    for registry, entries in saved:
        registry.clear()
        registry.update(entries)
    parse_codec.cache_clear()
