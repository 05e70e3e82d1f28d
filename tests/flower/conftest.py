"""Flower reads these as it is imported. With them it reports to nobody and asks for nothing."""

import os

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
