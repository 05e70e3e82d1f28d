"""A private copy of the sources, built afresh, so that edits during a campaign cannot affect it."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tools import bind_kernels

from .decoders import ROOT, RUST_BINARIES, build_rust
from .kernels import ROLES

# These follow CMakeLists.txt.
_FLAGS = ("-std=gnu11", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
_AVX2 = "-DGW_AVX2 -mavx2 -mfma -mbmi -mbmi2 -mpopcnt"
_AVX512 = (
    f"{_AVX2} -DGW_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vbmi -mavx512vnni "
    "-mpclmul -mvpclmulqdq -mprefer-vector-width=512"
)
_IS_X86 = platform.machine() in ("x86_64", "AMD64")
_LEVELS = {"portable": "", **({"avx2": _AVX2, "avx512": _AVX512} if _IS_X86 else {})}
_SHARED = ("binding.c", "dispatch.c", "tables.c")
# Comparisons in inner loops are too many to trace, and the seeds pass the ones at the top.
_SANITIZE = (
    *("-O1", "-gline-tables-only", "-fsanitize=fuzzer,address,undefined"),
    *("-fno-sanitize-recover=all", "-fno-sanitize-coverage=trace-cmp"),
)


class Snapshot:
    def __init__(self, work: Path) -> None:
        self.root = work / "snapshot"
        self.harness = self.root / "kernel-harness"
        self._objects = work / "objects"

    def command(self, module: str) -> list[str]:
        # Without `site`, since an editable install's import hook would give the checkout's package
        # in place of the copy, through a loader that atheris does not instrument.
        return [sys.executable, "-S", "-m", module]

    def environment(self) -> dict[str, str]:
        paths = os.pathsep.join([str(self.root), *sys.path])
        return {**os.environ, "PYTHONPATH": paths, "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}

    def build(self, jobs: int) -> bool:
        """Gives whether the Rust decoder could be built too."""
        clang = shutil.which("clang") or shutil.which("clang-14")
        if not clang:
            raise SystemExit("fuzzing needs clang and its runtime: see fuzz/README.md")
        shutil.rmtree(self.root, ignore_errors=True)
        self._objects.mkdir(parents=True, exist_ok=True)
        built = shutil.ignore_patterns("target", "__pycache__", "*.so")
        for folder in "gradwire", "spec", "fuzz", "tools":
            shutil.copytree(ROOT / folder, self.root / folder, ignore=built)
        if has_rust := build_rust():
            binaries = self.root / RUST_BINARIES.relative_to(ROOT)
            binaries.mkdir(parents=True)
            shutil.copy(RUST_BINARIES / "gradwire-conform", binaries)

        sources = self.root / "gradwire/_kernels/c"
        # Not in `sources`, which the package compares with what its module was built from.
        folder = Path(shutil.copytree(sources, self.root / "module"))
        headers = bind_kernels.read_headers(sources)
        bind_kernels.write_c(folder, headers, sources)
        module = (os.environ.get("CC", "cc"), "-O3", f"-I{sysconfig.get_path('include')}")
        self._link(
            folder, module, jobs, "-shared", "-o", str(self.root / "_gradwire_native.abi3.so")
        )
        self._link(
            self._fuzzed(folder, headers), (clang, *_SANITIZE), jobs, "-o", str(self.harness)
        )
        return has_rust

    def _fuzzed(self, sources: Path, headers: list[bind_kernels.Header]) -> Path:
        """The sources with only the kernels that are fuzzed, and the harness for the binding."""
        folder = Path(shutil.copytree(sources, self.root / "fuzzed-kernels"))
        declared = {kernel.name for header in headers for kernel in header.kernels}
        if missing := ROLES.keys() - declared:
            raise SystemExit(f"fuzz/kernels names kernels that do not exist: {sorted(missing)}")
        fuzzed = [replace(h, kernels=[k for k in h.kernels if k.name in ROLES]) for h in headers]
        (folder / "kernel_table.c").write_text(bind_kernels.c_table(fuzzed))
        for source in folder.glob("*.c"):
            defined = declared.intersection(
                re.findall(r"^\w+ gw_(\w+)\(", source.read_text(), re.M)
            )
            if defined and defined.isdisjoint(ROLES):
                source.unlink()
        shutil.copy(self.root / "fuzz/kernels/harness.c", folder / "binding.c")
        return folder

    def _link(self, folder: Path, compiler: tuple[str, ...], jobs: int, *output: str) -> None:
        # Every edit changes the checksum, but only the binding includes it.
        checksum = folder / "source_checksum.h"
        headers = b"".join(p.read_bytes() for p in sorted(folder.rglob("*.h")) if p != checksum)
        units: list[tuple[Path, list[str]]] = []
        for source in sorted(folder.glob("*.c")):
            if source.name in _SHARED:
                units.append((source, ["-DGW_HAS_X86_LEVELS"] * _IS_X86))
            else:
                units += [(source, [f"-DGW_LEVEL={k}", *v.split()]) for k, v in _LEVELS.items()]

        def compiled(unit: tuple[Path, list[str]]) -> str:
            source, command = unit[0], [*compiler, *_FLAGS, *unit[1]]
            own = source.read_bytes() + checksum.read_bytes() * (source.name == "binding.c")
            key = hashlib.sha256(repr(command).encode() + headers + own)
            target = self._objects / f"{key.hexdigest()[:24]}.o"
            if not target.exists():
                unfinished = target.with_suffix(".tmp")
                subprocess.run(
                    [*command, f"-I{folder}", "-c", source, "-o", unfinished], check=True
                )
                unfinished.rename(target)
            return str(target)

        with ThreadPoolExecutor(jobs) as pool:
            subprocess.run([*compiler, *pool.map(compiled, units), "-lm", *output], check=True)
