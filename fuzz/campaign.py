"""Fuzz every target from a fresh build of the current sources."""

import argparse
import math
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .decoders import NO_CARGO
from .kernels import ROLES
from .seeds import MAX_BYTES
from .snapshot import Snapshot
from .supervision import Outcome, supervise

# Shares of the budget. A kernel runs many more inputs a second, and has far fewer paths.
SHARES = {"message": 20, "incremental": 10, "salvage": 12, "differential": 20, "codec": 3}
SHARES |= {"patch": 20, "tree": 12}
SHARES |= dict.fromkeys(ROLES, 1) | {"rans_decode": 8, "rice_decode": 2, "lowrank_expand": 2}
SHARES |= {"build_tensors": 8, "find_changes": 6, "decode_run": 4}
# A hang is noticed only at the end of a turn, and each turn loads its corpus again.
_TURN_SECONDS = 150
_SHORT_INPUTS = {"python": 3000, "kernel": 10_000}


class Campaign:
    def __init__(self, work: Path) -> None:
        self.work, self.snapshot = work, Snapshot(work)
        self.findings = work / "findings"

    def in_snapshot(self, module: str, corpora: Path) -> int:
        command = [*self.snapshot.command(module), str(corpora)]
        environment = self.snapshot.environment()
        return subprocess.run(command, env=environment, cwd=self.snapshot.root).returncode

    def command(self, target: str) -> tuple[list[str], dict[str, str]]:
        environment = self.snapshot.environment()
        if target not in ROLES:
            return [*self.snapshot.command("fuzz.targets"), target], environment
        # Kernels allocate nothing, so freed blocks need not be kept to catch a later use.
        environment["ASAN_OPTIONS"] = "detect_leaks=0:quarantine_size_mb=1:malloc_context_size=0"
        return [str(self.snapshot.harness)], environment | {
            "GW_KERNEL": target,
            "GW_ROLES": ROLES[target],
        }

    def turn(self, target: str, corpora: Path, number: int, seconds: float, *flags: str) -> Outcome:
        command, environment = self.command(target)
        log = self.work / "logs" / f"{target}-{number}.log"
        longest = 512 if target in ("codec", "tree") else MAX_BYTES * (2 if target in ROLES else 1)
        command += [
            str(corpora / target),
            f"-artifact_prefix={self.findings / target}-",
            f"-max_len={longest}",
            # libFuzzer's own time limits go by the clock.
            *("-timeout=1000000", "-report_slow_units=1000000", "-print_final_stats=1", *flags),
        ]
        outcome = supervise(command, environment, self.snapshot.root, log, seconds)
        if outcome.failed:
            tail = log.read_text(errors="replace").splitlines()[-40:]
            print(f"Finding in {target}, from {log}:", *(line[:200] for line in tail), sep="\n  ")
        elif not outcome.guided:
            print(f"The target {target} ran with no coverage to guide it: see {log}")
        return outcome


def _report(outcomes: list[tuple[str, Outcome]]) -> None:
    print("| target | inputs | CPU seconds | findings |\n|---|--:|--:|--:|")
    for name in (*dict(outcomes), "all"):
        own = [outcome for target, outcome in outcomes if name in (target, "all")]
        inputs, seconds = sum(o.inputs for o in own), sum(o.cpu_seconds for o in own)
        print(f"| {name} | {inputs:,} | {seconds:,.0f} | {sum(o.failed for o in own)} |")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m fuzz.campaign", description=__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--cpu-minutes", type=float, help="the least CPU time to spend on fuzzing")
    mode.add_argument(
        "--short", action="store_true", help="a fixed, seeded run from the seeds alone"
    )
    mode.add_argument("--replay", nargs=2, metavar=("TARGET", "FILE"), help="run one saved input")
    parser.add_argument("--jobs", type=int, default=1, help="processes at once")
    parser.add_argument("--only", nargs="+", choices=SHARES, metavar="TARGET")
    default = Path(tempfile.gettempdir(), "gradwire-fuzz")
    parser.add_argument("--work", type=Path, default=default, help=f"by default {default}")
    return parser.parse_args()


def main() -> int:
    arguments = _arguments()
    sys.stdout.reconfigure(line_buffering=True)
    campaign = Campaign(arguments.work.resolve())
    print(f"Building a snapshot in {campaign.work}")
    if not campaign.snapshot.build(arguments.jobs):
        print(f"The differential target runs without Rust: {NO_CARGO}")
    if arguments.replay:
        command, environment = campaign.command(arguments.replay[0])
        command.append(str(Path(arguments.replay[1]).resolve()))
        return subprocess.run(command, env=environment, cwd=campaign.snapshot.root).returncode

    corpora = campaign.work / ("short-corpora" if arguments.short else "corpora")
    for stale in "logs", "short-corpora":
        shutil.rmtree(campaign.work / stale, ignore_errors=True)
    for folder in campaign.work / "logs", campaign.findings:
        folder.mkdir(exist_ok=True)
    if campaign.in_snapshot("fuzz.corpus", corpora):
        return 1

    shares = {name: SHARES[name] for name in arguments.only or SHARES}
    turns: list[tuple[int, str, float, list[str]]] = []
    for target, share in shares.items():
        if arguments.short:
            runs = _SHORT_INPUTS["kernel" if target in ROLES else "python"]
            turns.append((0, target, _TURN_SECONDS, ["-seed=1", f"-runs={runs}"]))
            continue
        seconds = 60 * arguments.cpu_minutes * share / sum(shares.values())
        count = math.ceil(seconds / _TURN_SECONDS)
        turns += [(number, target, seconds / count, []) for number in range(count)]
    turns.sort(key=lambda turn: turn[0])

    def take(turn: tuple[int, str, float, list[str]]) -> tuple[str, Outcome]:
        number, target, seconds, flags = turn
        return target, campaign.turn(target, corpora, number, seconds, *flags)

    with ThreadPoolExecutor(arguments.jobs) as pool:
        outcomes = list(pool.map(take, turns))
    _report(outcomes)
    failed = any(outcome.failed or not outcome.guided for _, outcome in outcomes)
    if not arguments.short and not arguments.only:
        failed |= campaign.in_snapshot("fuzz.branches", corpora) != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
