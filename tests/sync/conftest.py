import pytest
from sync_kit import Place

from gradwire.sync import layout


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """So that these small models have several parts, and tensors that are cut."""
    monkeypatch.setattr(layout, "_MIN_PART_BYTES", 16_000)


@pytest.fixture
def place(tmp_path):
    return Place(str(tmp_path / "store"))
