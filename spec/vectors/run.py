"""Check a decoder against the conformance vectors. README.md describes the protocol."""

import argparse
import contextlib
import hashlib
import json
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

DIRECTORY = Path(__file__).resolve().parent
BYTE_CODERS = ("zstd", "deflate")
NEWEST_FORMAT = 2

Reply = dict[str, Any]
_NO_MEMORY = {"error": "limit", "refusal": "limit-memory"}


@dataclass(frozen=True)
class Vector:
    file: str
    comment: str
    message: bytes
    base: bytes | None
    limits: Mapping[str, int]
    needs: tuple[str, ...]
    expect: Reply
    state: bytes | None = None
    format: int = 1
    large: bool = False

    def request(self) -> str:
        return request(self.message, self.base, self.limits, self.state)

    def expected(self, without: Collection[str] = ()) -> Reply:
        """Give the right reply from a decoder that lacks the coders in `without`."""
        if any(coder in without for coder in self.needs):
            return {"error": "unsupported", "refusal": "coder-missing"}
        return self.expect


def load(
    directory: Path = DIRECTORY, format: int = NEWEST_FORMAT, large: bool = True
) -> list[Vector]:
    """Give the vectors as they hold for a decoder that has the versions up to `format`."""
    manifest = json.loads((directory / "manifest.json").read_text(encoding="utf-8"))
    vectors = [
        Vector(
            file=entry["file"],
            comment=entry["comment"],
            message=(directory / entry["file"]).read_bytes(),
            base=(directory / entry["base"]).read_bytes() if "base" in entry else None,
            limits=entry.get("limits", {}),
            needs=tuple(entry.get("needs", ())),
            expect=entry["expect"],
            # The protocol of version 1 has no such key.
            state=bytes.fromhex(entry["state"]) if "state" in entry and format > 1 else None,
            format=entry.get("format", 1),
            large=entry.get("large", False),
        )
        for entry in manifest["vectors"]
        if format <= manifest["last_format"].get(entry["file"], format)
        if large or not entry.get("large")
    ]
    return [vector if vector.format <= format else _too_new(vector) for vector in vectors]


def _too_new(vector: Vector) -> Vector:
    # An older decoder might not read the base either.
    expect = {"error": "unsupported", "refusal": "version"}
    return replace(vector, base=None, needs=(), expect=expect)


def request(
    message: bytes,
    base: bytes | None = None,
    limits: Mapping[str, int] | None = None,
    state: bytes | None = None,
) -> str:
    """Give a request line, without its newline."""
    words = [f"message={message.hex()}"]
    if base is not None:
        words.append(f"base={base.hex()}")
    if state is not None:
        words.append(f"state={state.hex()}")
    return " ".join(words + [f"{name}={value}" for name, value in (limits or {}).items()])


def compare(expected: Reply, reply: Reply, *, refusals: bool = False) -> str | None:
    """Say how a reply is wrong, or give None. Keys that `expected` lacks are ignored."""
    if "error" in expected or "error" in reply:
        keys = ("error", "refusal") if refusals else ("error",)
        if all(expected.get(key) == reply.get(key) for key in keys):
            return None
        return f"expected {_outcome(expected)}, got {_outcome(reply)}"
    return _difference(expected, reply, "reply")


def _outcome(reply: Reply) -> str:
    return f"{reply['error']} ({reply.get('refusal')})" if "error" in reply else "no error"


def _difference(expected: object, got: object, path: str) -> str | None:
    if isinstance(expected, dict) and isinstance(got, dict):
        if "sha256" in expected:
            got = {**got, "sha256": _sha256(got.get("data"))}
        found = (
            _difference(value, got[key], f"{path}.{key}") if key in got else f"{path} lacks {key}"
            for key, value in expected.items()
        )
        return next(filter(None, found), None)
    if isinstance(expected, list) and isinstance(got, list) and len(expected) == len(got):
        found = (_difference(value, got[i], f"{path}[{i}]") for i, value in enumerate(expected))
        return next(filter(None, found), None)
    if expected == got:
        return None
    if isinstance(expected, str) and isinstance(got, str) and path.endswith(".data"):
        starts = range(0, max(len(expected), len(got)), 2)
        at = next(i for i in starts if expected[i : i + 2] != got[i : i + 2])
        path, expected, got = f"{path} from byte {at // 2}", expected[at:][:32], got[at:][:32]
    return f"{path}: expected {expected!r:.80}, got {got!r:.80}"


def _sha256(data: object) -> str:
    """Give the digest of a reply's `data`, or say why it has none."""
    with contextlib.suppress(ValueError):
        if isinstance(data, str) and (elements := bytes.fromhex(data)).hex() == data:
            return hashlib.sha256(elements).hexdigest()
    return "no data in lower-case hex"


class DecoderError(Exception):
    """The decoder stopped, hung, or replied with something other than a JSON object."""


class Decoder:
    """A command that speaks the protocol. After a `DecoderError`, the next request restarts it."""

    def __init__(self, command: Sequence[str], timeout: float = 10.0) -> None:
        self._command = list(command)
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Decoder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def ask(self, request_line: str) -> Reply:
        if self._process is None:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe)
        lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        # Pipes have no portable time limit, so a thread does the waiting.
        arguments = (self._process, request_line, lines)
        threading.Thread(target=_exchange, args=arguments, daemon=True).start()
        try:
            line = lines.get(timeout=self._timeout)
        except queue.Empty:
            # The thread may still be blocked on the pipes, and closing them would block as well.
            self._process.kill()
            self._process.wait()
            self._process = None
            raise DecoderError(f"no reply within {self._timeout:g} s") from None
        with contextlib.suppress(ValueError):
            if isinstance(reply := json.loads(line), dict):
                return reply
        self.close()
        raise DecoderError(f"not a JSON object: {line!r:.80}" if line else "the decoder stopped")

    def close(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(OSError):
            process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=1)
        process.kill()
        process.wait()
        process.stdout.close()


def _exchange(
    process: "subprocess.Popen[bytes]", request_line: str, lines: "queue.SimpleQueue[bytes]"
) -> None:
    assert process.stdin is not None and process.stdout is not None
    try:
        process.stdin.write(request_line.encode() + b"\n")
        process.stdin.flush()
        lines.put(process.stdout.readline())
    except OSError:
        lines.put(b"")


def check(
    ask: Callable[[str], Reply],
    vectors: Iterable[Vector] | None = None,
    *,
    refusals: bool = False,
    without: Collection[str] = (),
) -> list[str]:
    """Put the vectors (by default, all) to `ask`, and give one line for each that fails."""
    failures = []
    for vector in load() if vectors is None else vectors:
        try:
            reply = ask(vector.request())
            fault = compare(vector.expected(without), reply, refusals=refusals)
            if vector.large and compare(_NO_MEMORY, reply, refusals=True) is None:
                fault = None
        except DecoderError as error:
            fault = str(error)
        if fault is not None:
            failures.append(f"{vector.file}: {fault}")
    return failures


def _total(vectors: Sequence[Vector], failed: int, format: int, without: Collection[str]) -> str:
    """Give the last line. It owns up to the vectors that an option let the decoder refuse."""
    excused = {
        f"--format {format}": sum(vector.format > format for vector in vectors),
        f"--without {','.join(without)}": sum(
            any(coder in without for coder in vector.needs) for vector in vectors
        ),
    }
    notes = [f"; {option} made {n} expect unsupported" for option, n in excused.items() if n]
    return f"{len(vectors) - failed} of {len(vectors)} vectors pass{''.join(notes)}"


def _coders(text: str) -> list[str]:
    names = text.split(",")
    if not set(names) <= set(BYTE_CODERS):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(BYTE_CODERS)}")
    return names


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, usage="%(prog)s [options] -- COMMAND...")
    parser.add_argument("--refusals", action="store_true", help="compare refusal names too")
    parser.add_argument(
        "--format",
        type=int,
        choices=range(1, NEWEST_FORMAT + 1),
        default=NEWEST_FORMAT,
        help=f"the newest version it has (default {NEWEST_FORMAT})",
    )
    parser.add_argument(
        "--without", type=_coders, default=[], metavar="CODERS", help="coders it lacks, by commas"
    )
    parser.add_argument(
        "--timeout", type=float, default=10.0, metavar="SECONDS", help="for each reply (default 10)"
    )
    parser.add_argument("command", nargs="+", help="the decoder and its arguments")
    options = parser.parse_args(argv)
    vectors = load(format=options.format)
    try:
        with Decoder(options.command, options.timeout) as decoder:
            failures = check(
                decoder.ask, vectors, refusals=options.refusals, without=options.without
            )
    except OSError as error:
        parser.error(f"cannot run the decoder: {error}")
    for failure in failures:
        print(f"FAIL {failure}")
    print(_total(vectors, len(failures), options.format, options.without))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
