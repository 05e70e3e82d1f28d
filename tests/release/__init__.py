"""What release 0.1.0 (commit affabb9) wrote and offered, which every later version must honour.

These tests use only public names and the command line, and nothing from the other tests' folders.
A failure here is a broken promise: change the library, and never these tests or `data/`.
`generate.py` wrote that folder, and runs only on the release.
"""

import os

# Flower reads these as it is imported. With them it reports to nobody and asks for nothing.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
