"""The decoders: their mutants, how to start one, and which vectors can tell it apart."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from spec.reference import Limits
from spec.reference.records import read_records
from spec.reference.tree import CLASS_OF
from spec.vectors.run import BYTE_CODERS, DIRECTORY, Decoder, Reply, Vector, load

from . import python_edits, rust_edits
from .judge import Ask
from .mutant import Mutant, mutants_of

Line = tuple[str, int]


class Reference:
    """Imports a changed copy of the package from memory, which is quicker than a new process."""

    _PACKAGE = "mutated_reference"
    vectors = staticmethod(load)

    def __init__(self, vectors: Sequence[Vector]) -> None:
        paths = sorted((DIRECTORY.parent / "reference").glob("*.py"))
        self._sources = {path.name: path.read_text() for path in paths if path.stem != "__main__"}
        self._originals = {file: compile(s, file, "exec") for file, s in self._sources.items()}
        self._code: dict[str, CodeType] = self._originals
        sys.meta_path.insert(0, self)
        self._on_import = self._lines_run(self._import)
        self._reach = {vector.file: self._reached_by(vector) for vector in vectors}

    def mutants(self) -> Iterator[Mutant]:
        for file, source in self._sources.items():
            if self._is_subject(file):
                yield from mutants_of(file, source, python_edits.edits(source))

    def _is_subject(self, file: str) -> bool:
        return file != "tree.py"

    def build(self, mutant: Mutant | None, work: Path) -> bool:
        changed = {mutant.file: compile(mutant.text, mutant.file, "exec")} if mutant else {}
        self._code = self._originals | changed
        return True

    @contextmanager
    def start(self) -> Iterator[Ask]:
        yield self._import()

    def relevant(self, mutant: Mutant, vectors: Sequence[Vector]) -> list[Vector]:
        first, last = (mutant.source.count("\n", 0, at) + 1 for at in mutant.edit[:2])
        lines = {(mutant.file, number) for number in range(first, last + 1)}
        reaching = [vector for vector in vectors if lines & self._reach[vector.file]]
        return reaching if reaching and not lines & self._on_import else list(vectors)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name.partition(".")[0] != self._PACKAGE:
            return None
        return ModuleSpec(name, self, is_package=name == self._PACKAGE)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(self._code[f"{module.__name__.partition('.')[2] or '__init__'}.py"], vars(module))

    def _import(self) -> Ask:
        for name in [name for name in sys.modules if name.startswith(self._PACKAGE)]:
            del sys.modules[name]
        return self._answerer()

    def _answerer(self) -> Ask:
        return importlib.import_module(self._PACKAGE).answer

    def _reached_by(self, vector: Vector) -> set[Line]:
        # A new import has empty caches, which would otherwise hide lines.
        answer = self._import()
        return self._lines_run(lambda: answer(vector.request()))

    def _lines_run(self, action: Any) -> set[Line]:
        lines = set()

        def trace(frame: FrameType, event: str, _: object) -> Any:
            if frame.f_code.co_filename not in self._sources:
                return None
            lines.add((frame.f_code.co_filename, frame.f_lineno))
            return trace

        sys.settrace(trace)
        try:
            action()
        finally:
            sys.settrace(None)
        return lines


class Trees(Reference):
    """The reference's reader of trees, which are no part of a decoder's reply."""

    @staticmethod
    def vectors() -> list[Vector]:
        vectors = []
        for entry in json.loads((DIRECTORY / "trees.json").read_text()):
            data = bytes.fromhex(entry.get("message") or entry["tree"])
            # These travel in the request's limits.
            options = {"whole": int("message" in entry), "zeros": entry.get("zeros", 0)}
            options |= {"tensors": entry["tensors"], **entry.get("limits", {})}
            refusal = entry.get("refusal")
            expect = {"error": CLASS_OF[refusal]} if refusal else {"nodes": entry["nodes"]}
            vectors.append(Vector(entry["comment"], "", data, None, options, (), expect))
        return vectors

    def _is_subject(self, file: str) -> bool:
        return file == "tree.py"

    def _answerer(self) -> Ask:
        reader = importlib.import_module(f"{self._PACKAGE}.tree")

        def answer(line: str) -> Reply:
            words = dict(word.split("=") for word in line.split())
            data = bytes.fromhex(words.pop("message"))
            options = {name: int(value) for name, value in words.items()}
            data += bytes(options.pop("zeros"))
            whole = options.pop("whole")
            tree = reader.find_tree(read_records(data, 1, Limits())) if whole else data
            try:
                return {"nodes": None if tree is None else reader.read_tree(tree, **options)}
            except reader.TreeRefusal as refusal:
                return {"error": refusal.error_class}

        return answer


class Rust:
    """Rebuilds a copy of the crate, with no optimisation and no check that a release lacks."""

    _CRATE = DIRECTORY.parent / "rust"
    _FLAGS = "-Cdebuginfo=0 -Coverflow-checks=off -Cdebug-assertions=off -Awarnings"
    _NOT_THE_DECODER = ("bin/", "encoder.rs", "top_k.rs", "decoding_tests.rs", "version_2_tests.rs")
    _BYTE_CODER_FILES = ("stream/mod.rs", "stream/byte_coder.rs", "stream/contexts.rs")
    vectors = staticmethod(load)

    def __init__(self, vectors: Sequence[Vector]) -> None:
        self._copy: Path | None = None

    def mutants(self) -> Iterator[Mutant]:
        for path in sorted((self._CRATE / "src").rglob("*.rs")):
            file, source = path.relative_to(self._CRATE / "src").as_posix(), path.read_text()
            if not file.startswith(self._NOT_THE_DECODER):
                yield from mutants_of(file, source, rust_edits.edits(source))

    def build(self, mutant: Mutant | None, work: Path) -> bool:
        if not work.exists():
            shutil.copytree(self._CRATE, work, ignore=shutil.ignore_patterns("target"))
        self._copy = work
        if mutant is None:
            return self._cargo(work)
        path = work / "src" / mutant.file
        path.write_text(mutant.text)
        try:
            return self._cargo(work)
        finally:
            path.write_text(mutant.source)

    def _cargo(self, work: Path) -> bool:
        command = ["cargo", "build", "--offline", "--bin=gradwire-conform", "--target-dir=target"]
        environment = os.environ | {"RUSTFLAGS": self._FLAGS}
        done = subprocess.run(command, cwd=work, env=environment, capture_output=True)
        return done.returncode == 0

    @contextmanager
    def start(self) -> Iterator[Ask]:
        command = [f"{self._copy}/target/debug/gradwire-conform"]
        for name in BYTE_CODERS:
            command += ["--coder", f"{name}={sys.executable} {DIRECTORY / 'expand.py'} {name}"]
        # The judge bounds CPU time instead.
        with Decoder(command, timeout=1e6) as decoder:
            yield decoder.ask

    def relevant(self, mutant: Mutant, vectors: Sequence[Vector]) -> list[Vector]:
        """A stream under a byte coder costs a process, so only the code for them gets those."""
        return [v for v in vectors if not v.needs or mutant.file in self._BYTE_CODER_FILES]
