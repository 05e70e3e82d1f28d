"""The decoding side's branch coverage, from replaying corpora: python -m fuzz.branches FOLDER."""

import json
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import coverage

REQUIRED_PERCENT = 95

# Everything that reads a message's bytes, or acts on what they say.
MODULES = (
    *("wire/*.py", "coders/*.py", "indices/*.py", "values/*.py", "layers/*.py"),
    *("base.py", "building.py", "decoding.py", "incremental.py", "inspection.py", "reading.py"),
    *("salvaged.py", "salvaging.py"),
)
# The functions, classes and modules among them that only an encoder runs.
ENCODER_SIDE = {
    "wire/fields.py": ("varint",),
    "wire/metadata.py": ("_plain", "pack_metadata"),
    "wire/records.py": ("seal", "ChainWriter"),
    "coders/byte_coded.py": ("write_byte_coded",),
    "coders/packed.py": ("pack",),
    "coders/rans.py": ("RansPlan", "_lanes"),
    "coders/rice.py": ("RicePlan",),
    "coders/streams.py": ("write_stream", "_smallest", "_looks_uniform"),
    "values/affine.py": ("AffineBlock.write",),
    "values/lowrank.py": ("LowRankBlock.write",),
    "values/raw.py": ("RawBlock.write",),
    "layers/framing.py": ("tensor_records", "start_message"),
    "layers/segment.py": ("Segment.write",),
}


def _replay(corpora: Path) -> None:
    for name in "message", "incremental", "salvage":
        target = import_module(f"fuzz.targets.{name}")
        target.prepare()
        for path in sorted((corpora / name).iterdir()):
            # The campaign reports findings.
            with suppress(Exception):
                target.check(path.read_bytes())


def main(corpora: Path) -> int:
    spec = find_spec("gradwire")
    assert spec and spec.origin
    package = Path(spec.origin).parent
    files = sorted(str(path) for pattern in MODULES for path in package.glob(pattern))
    tracer = coverage.Coverage(data_file=None, branch=True, include=files, config_file=False)
    with tracer.collect():
        _replay(corpora)
    with tempfile.NamedTemporaryFile() as report:
        tracer.json_report(files, outfile=report.name)
        measured = json.load(report)["files"]

    taken = total = 0
    for path, file in measured.items():
        module = Path(path).resolve().relative_to(package.resolve()).as_posix()
        excluded = tuple(f"{name}." for name in ENCODER_SIDE.get(module, ()))
        for function, found in file["functions"].items():
            if not f"{function}.".startswith(excluded):
                taken += len(found["executed_branches"])
                total += len(found["executed_branches"]) + len(found["missing_branches"])
                if missed := [
                    f"{a}->{b if b > 0 else 'exit'}" for a, b in found["missing_branches"]
                ]:
                    print(f"  not taken: {module} {function} {' '.join(missed)}")
    print(f"Branch coverage of the decoding side: {taken} of {total}, {100 * taken / total:.1f}%")
    return 0 if 100 * taken >= REQUIRED_PERCENT * total else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
