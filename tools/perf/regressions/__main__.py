"""Plays harmful and neutral deploys on simulated endpoints, and prints the table of verdicts in docs/accuracy.md.

Run it as `.venv/bin/python -m tools.perf.regressions`. It exits 1 if it misses a target.
"""

import argparse
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from statistics import median

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
django.setup()

from gpulse.protocol.changes import Verdict  # noqa: E402
from tests.support.shared import SHARED_DATA  # noqa: E402
from tools.perf.regressions.runs import SCENARIOS, Run, play  # noqa: E402
from tools.perf.slowness.cases import load_traces, seed_range  # noqa: E402

_MIN_CAUGHT = 0.9
_MAX_FALSE = 0.01
_TARGET_TIME = timedelta(minutes=10)
_VERDICTS = (Verdict.WORSE, Verdict.UNCHANGED, Verdict.BETTER, Verdict.UNDECIDED)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.perf.regressions", description=__doc__)
    parser.add_argument("--seeds", type=seed_range, default="0-9", help="each gives one run of each scenario")
    parser.add_argument("--scenarios", nargs="+", choices=list(SCENARIOS), default=list(SCENARIOS), metavar="NAME")
    parser.add_argument("--traces", type=Path, default=SHARED_DATA / "traces", help="a directory of CSV traces")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no more seeds after this long")
    parser.add_argument("--verbose", action="store_true", help="describe every run, and not only the wrong ones")
    return parser.parse_args()


def _row(title: str, trace: str, runs: Sequence[Run]) -> str:
    counts = Counter(run.assessment.verdict for run in runs)
    times = [run.took for run in runs if run.assessment.verdict != Verdict.UNDECIDED]
    in_time = sum(took <= _TARGET_TIME for took in times)
    typical = f"{median(took.total_seconds() for took in times) / 60:.1f} min" if times else ""
    cells = [title, trace, len(runs), *(counts[verdict] for verdict in _VERDICTS), in_time, typical]
    return f"| {' | '.join(map(str, cells))} |"


def _share_worse(runs: Sequence[Run]) -> float:
    return sum(run.assessment.verdict == Verdict.WORSE for run in runs) / len(runs)


def main() -> int:
    arguments, began = _arguments(), time.process_time()
    traces = load_traces(arguments.traces)
    runs: dict[str, list[Run]] = {name: [] for name in arguments.scenarios}
    deadline = time.monotonic() + 60 * arguments.minutes
    for seed in arguments.seeds:
        for name, played in runs.items():
            played.append(run := play(name, seed, traces))
            verdict = run.assessment.verdict
            is_wrong = (verdict == Verdict.WORSE) != SCENARIOS[name].is_loss
            if is_wrong or arguments.verbose:
                heading = f"{'WRONG ' * is_wrong}{name}, seed {seed}: {run.description}"
                print(f"{heading}\n  {verdict} after {run.took}: {run.assessment.reason}", file=sys.stderr)
        if time.monotonic() > deadline:
            break
    print("| Change | Trace | Runs | Worse | Unchanged | Better | Undecided | Decided in 10 min | Median time |")
    print("|---" * 9 + "|")
    for name, played in runs.items():
        for trace in sorted({run.trace for run in played}):
            print(_row(SCENARIOS[name].title, trace, [run for run in played if run.trace == trace]))
    losses = [run for name in runs if SCENARIOS[name].is_loss for run in runs[name]]
    neutral = [run for name in runs if not SCENARIOS[name].is_loss for run in runs[name]]
    for title, group in (("**All losses**", losses), ("**All neutral**", neutral)):
        if group:
            print(_row(title, "", group))
    print(f"\n{time.process_time() - began:.0f} CPU-seconds")
    return int(
        bool((losses and _share_worse(losses) < _MIN_CAUGHT) or (neutral and _share_worse(neutral) > _MAX_FALSE))
    )


if __name__ == "__main__":
    sys.exit(main())
