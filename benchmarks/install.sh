#!/usr/bin/env bash
# Install what the benchmarks need, peers included, into a virtual environment.
# Usage: benchmarks/install.sh [DIRECTORY]   (default .venv-bench; created if absent)
set -euo pipefail

environment=${1:-.venv-bench}
python=$environment/bin/python
[ -x "$python" ] || "${PYTHON:-python3}" -m venv "$environment"

# Unconstrained, a peer can swap torch for a newer CUDA build of several GB.
# hivemind's 8-bit codecs cannot decode on NumPy 2.4.
torch='torch==2.13.0'
numpy='numpy>=2.0,<2.4'
constraints=$(mktemp)
trap 'rm -f "$constraints"' EXIT
printf '%s\n' "$torch" "$numpy" >"$constraints"

install() {
    "$python" -m pip install --quiet --disable-pip-version-check --constraint "$constraints" "$@"
}

install "$torch" "$numpy"
install transformers scikit-learn pillow matplotlib threadpoolctl \
    ml_dtypes zstandard msgpack safetensors rich setuptools wheel
install gguf pysz zipnn hivemind bitsandbytes

# srrcomp's build imports torch, so it has to see this environment.
install --no-build-isolation --no-deps srrcomp
# nncodec's requirements serve its training scripts; the codec itself needs only NumPy.
install --no-deps 'nncodec==2.1.*'
