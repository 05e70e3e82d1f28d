"""Plant small mistakes in a decoder, one at a time, and report those that pass every vector."""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from spec.reference import answer
from spec.vectors.run import BYTE_CODERS, Vector, request

from ..generate import generate
from .judge import KILLED, SURVIVED, TIMEOUT, UNVIABLE, costs, judge
from .mutant import Mutant
from .subjects import Reference, Rust, Trees

SUBJECTS = {"reference": Reference, "rust": Rust, "trees": Trees}


class Trials:
    """Tries mutants. Each worker process has its own copy, and its own folder to build in."""

    def __init__(self, subject: Reference | Rust, vectors: Sequence[Vector], work: Path) -> None:
        self._subject, self._work = subject, work
        if not subject.build(None, work / "unchanged"):
            raise SystemExit("the unchanged decoder does not build")
        self._costs = costs(subject.start, vectors)
        self._vectors = sorted(vectors, key=lambda vector: self._costs[vector.file])

    def run(self, mutant: Mutant) -> tuple[str, str, str]:
        if not self._subject.build(mutant, self._work / str(os.getpid())):
            return mutant.name, UNVIABLE, ""
        vectors = self._subject.relevant(mutant, self._vectors)
        seconds = 2 + 2 * sum(self._costs[vector.file] for vector in vectors)
        outcome, file = judge(self._subject.start, vectors, seconds)
        # Neighbouring mutants tend to fall to the same vector.
        if outcome == KILLED and self._costs[file] < 0.02:
            self._vectors.sort(key=lambda vector: vector.file != file)
        return mutant.name, outcome, file


_trials: Trials


def _run(mutant: Mutant) -> tuple[str, str, str]:
    return _trials.run(mutant)


def generated(count: int) -> list[Vector]:
    vectors = []
    for seed in range(count):
        message, base, limits, state = generate(seed, BYTE_CODERS)
        expect = answer(request(message, base, limits, state))
        vectors.append(Vector(f"seed {seed}", "", message, base, limits or {}, (), expect, state))
    return vectors


def known_survivors(decoder: str) -> dict[str, str]:
    """Give the heading that each is listed under."""
    known, heading = {}, ""
    for line in Path(__file__).with_name(f"{decoder}.txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            heading = line.strip("[]")
        elif line and not line.startswith("#"):
            known[line] = heading
    return known


def report(outcomes: dict[str, str], known: dict[str, str]) -> int:
    survivors = [name for name, outcome in outcomes.items() if outcome == SURVIVED]
    new = [name for name in survivors if name not in known]
    for name in new:
        print(f"NEW {name}")
    dead = [name for name in known if outcomes.get(name, SURVIVED) != SURVIVED]
    for name in dead:
        print(f"LISTED, BUT {outcomes[name].upper()} {name}")
    counts = Counter(outcomes.values())
    totals = (f"{counts[one]} {one}" for one in (UNVIABLE, KILLED, TIMEOUT, SURVIVED))
    print(f"{len(outcomes)} mutants: {', '.join(totals)}")
    for heading, count in Counter(known.get(name, "new") for name in survivors).items():
        print(f"  {count} {heading}")
    return 1 if new or dead else 0


def main() -> int:
    global _trials
    parser = argparse.ArgumentParser(prog="python -m fuzz.mutants", description=__doc__)
    parser.add_argument("decoder", choices=SUBJECTS)
    parser.add_argument("--only", default="", metavar="TEXT", help="mutants whose name has this")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--log", type=Path, help="record outcomes here, and skip mutants that it shows are dead"
    )
    parser.add_argument(
        "--generated",
        type=int,
        metavar="COUNT",
        help="judge the listed survivors by this many generated messages, in place of the vectors",
    )
    options = parser.parse_args()
    known = known_survivors(options.decoder)
    kind = SUBJECTS[options.decoder]
    if options.generated and kind is Trees:
        parser.error("generated messages have no trees")
    vectors = generated(options.generated) if options.generated else kind.vectors()
    subject = kind(vectors)
    mutants = [mutant for mutant in subject.mutants() if options.only in mutant.name]
    if options.generated:
        mutants = [mutant for mutant in mutants if mutant.name in known]
    with open(options.log or os.devnull, "a+") as log, tempfile.TemporaryDirectory() as work:
        log.seek(0)
        logged = {name: outcome for name, outcome, _ in map(json.loads, log)}
        outcomes = {mutant.name: logged.get(mutant.name, SURVIVED) for mutant in mutants}
        alive = [mutant for mutant in mutants if outcomes[mutant.name] == SURVIVED]
        _trials = Trials(subject, vectors, Path(work))
        with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
            for name, outcome, file in pool.imap_unordered(_run, alive):
                outcomes[name] = outcome
                print(json.dumps([name, outcome, file]), file=log, flush=True)
    return report(outcomes, known)


if __name__ == "__main__":
    sys.exit(main())
