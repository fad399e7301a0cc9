"""Measures gpulse under a simulated fleet, and prints each figure beside its target. See docs/performance.md.

Run it as `.venv/bin/python tools/perf/fleet.py [SCENARIO ...] [--json]`. It starts its own Redis, PostgreSQL and gpulse
on loopback. The exit status is 1 if a target was missed.
"""

import argparse
import json
import os
import resource
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from importlib import import_module
from itertools import repeat
from pathlib import Path

if not __package__:  # as a script, its own folder would hide the package `fleet`
    sys.path[:] = [str(Path(__file__).resolve().parents[2]), *sys.path[1:]]

import psutil
import pytest

from tools.perf.load.figures import Figure
from tools.perf.load.options import Options

SCENARIOS = (
    "full",
    "hang",
    "large",
    "prometheus",
    "disk",
    "embedded",
    "idle",
    "transfer",
    "agent",
    "scaling",
    "shared",
)


def measure(names: Sequence[str], options: Options) -> Iterator[tuple[str, Figure]]:
    from gpulse.server.startup import load_django

    load_django()  # only so that the scenarios can be imported: this process opens no database
    from tools.perf.load.scenarios import full

    if phases := [name for name in full.PHASES if name in names]:
        yield from _or_failure(phases[0], full.phases(options, phases))
    for name in SCENARIOS:
        if name in names and name not in full.PHASES:
            scenario = getattr(import_module(f"tools.perf.load.scenarios.{name}"), name)
            yield from _or_failure(name, zip(repeat(name), scenario(options)))


def _or_failure(name: str, figures: Iterator[tuple[str, Figure]]) -> Iterator[tuple[str, Figure]]:
    """A scenario that breaks is a miss, and the others still run."""
    try:
        yield from figures
    except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:  # the last two from tests.support
        traceback.print_exc()
        yield (
            name,
            Figure(
                "failures of the scenario itself", 1, target=("exactly", 0), note=str(error).partition("\n")[0][:200]
            ),
        )


def read_arguments() -> tuple[list[str], Options, bool]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)}; by default all")
    parser.add_argument("--json", action="store_true")
    for flag in fields(Options):
        meaning = flag.metadata["help"] + (f" (default: {flag.default})" if flag.default else "")
        kind = Path if flag.name == "profile" else int
        parser.add_argument(f"--{flag.name.replace('_', '-')}", type=kind, default=flag.default, help=meaning)
    given = vars(parser.parse_intermixed_args())
    names, as_json = given.pop("scenarios") or list(SCENARIOS), given.pop("json")
    if unknown := [name for name in names if name not in SCENARIOS]:
        parser.error(f"there is no scenario {unknown[0]}; choose from {', '.join(SCENARIOS)}")
    if negative := [name for name, value in given.items() if isinstance(value, int) and value < 0]:
        parser.error(f"--{negative[0].replace('_', '-')} cannot be negative")
    if given["nodes"] < max(10, given["endpoints"]):
        parser.error("--nodes must be at least 10, and at least --endpoints")
    return names, Options(**given), as_json


def main() -> int:
    names, options, as_json = read_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    machine = {"cores": len(os.sched_getaffinity(0)), "memory_gb": round(psutil.virtual_memory().total / 1e9)}
    # With --json the text still goes to standard error, so that a long run shows its figures as they come.
    text = sys.stderr if as_json else sys.stdout
    print(
        f"The fleet, its endpoints and its browsers are simulated. The machine has {machine['cores']} cores.", file=text
    )
    found = []
    for scenario, figure in measure(names, options):
        found.append({"scenario": scenario, **figure.as_json()})
        print(f"{scenario:<11}{figure.as_text()}", file=text, flush=True)
    if as_json:
        result = {"simulated": True, "machine": machine, "options": asdict(options), "figures": found}
        print(json.dumps(result, indent=1, default=str))
    return int(any(figure["met"] is False for figure in found))


if __name__ == "__main__":
    sys.exit(main())
