"""Runs one target under libFuzzer. It continues after a failure, and keeps the shortest input for each failing line."""

import argparse
import contextlib
import hashlib
import importlib
import os
import random
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import atheris

from tools.fuzz import django_setup
from tools.fuzz.targets import FOUND, TARGETS

_ROOT = Path(__file__).parents[2]
_PACKAGES = ["agent", "alerts", "capacity", "clients", "core", "dashboard", "diagnosis", "endpoints", "fleet", "probes"]
_SLOWEST_CPU_SECONDS = 10
_LIMITS = ["-max_len=16384", "-rss_limit_mb=1500", "-timeout=600", "-report_slow_units=600"]
_CLEAN_UP = contextlib.ExitStack()


class Campaign:
    def __init__(self, name: str, check: Callable[[bytes], None], cpu_seconds: float) -> None:
        self._name, self._check, self._cpu_seconds = name, check, cpu_seconds
        self._began = time.process_time()
        self._executions = 0
        self._failures: dict[str, Path] = {}

    def try_input(self, data: bytes) -> None:
        began = time.process_time()
        self._executions += 1
        try:
            self._check(data)
            if time.process_time() - began > _SLOWEST_CPU_SECONDS:
                raise TimeoutError(f"it took over {_SLOWEST_CPU_SECONDS} s of CPU")
        except Exception as error:
            self._keep(data, error)
        if time.process_time() - self._began > self._cpu_seconds:
            self._finish()

    def _keep(self, data: bytes, error: Exception) -> None:
        place = _place_of(error)
        if earlier := self._failures.get(place):
            if len(data) < earlier.stat().st_size:
                earlier.write_bytes(data)
            return
        path = self._failures[place] = FOUND / self._name / hashlib.sha256(data).hexdigest()[:12]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        traceback.print_exception(error, limit=-6)

    def _finish(self) -> None:
        print(f"{self._name}: {self._executions} executions, {len(self._failures)} failures")
        for place, path in self._failures.items():
            print(f"  {path.relative_to(_ROOT)}: {place}")
        sys.stdout.flush()
        _CLEAN_UP.close()
        os._exit(bool(self._failures))  # libFuzzer never returns, and would report SystemExit as a crash


def _place_of(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if frame.filename.startswith(str(_ROOT)) and ".venv" not in frame.filename][-1]
    return f"{type(error).__name__} at {Path(ours.filename).relative_to(_ROOT)}:{ours.lineno}"


def _corpus(name: str, target: ModuleType) -> Path:
    """Return the target's corpus directory, which is kept so that each run continues from the last."""
    folder = _ROOT / ".fuzz" / name
    folder.mkdir(parents=True, exist_ok=True)
    for seed in target.seeds():
        (folder / hashlib.sha256(seed).hexdigest()).write_bytes(seed)
    return folder


def _mutator(target: ModuleType) -> Callable[[bytes, int, int], bytes]:
    def mutate(data: bytes, max_bytes: int, seed: int) -> bytes:
        choices = random.Random(seed)
        changed = target.mutate(data, choices) if hasattr(target, "mutate") else None
        return changed if changed and len(changed) <= max_bytes else bytes(atheris.Mutate(data, max_bytes))

    return mutate


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run fuzz", epilog="Other flags, such as -max_len=N, go to libFuzzer.")
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time (default: 60)")
    parser.add_argument("--postgres", action="store_true", help="in place of SQLite, which enforces no lengths")
    options, flags = parser.parse_known_args()
    with atheris.instrument_imports(include=_PACKAGES):
        _CLEAN_UP.enter_context(django_setup.loaded(migrate=options.target == "reports", on_postgres=options.postgres))
        target = importlib.import_module(f"tools.fuzz.targets.{options.target}")
        # Run it once, so that modules which it imports lazily are instrumented too.
        target.check(next(iter(target.seeds())))
    corpus = _corpus(options.target, target)
    campaign = Campaign(options.target, target.check, options.seconds)
    arguments = [sys.argv[0], *_LIMITS, f"-artifact_prefix={corpus}-", *flags, str(corpus)]
    atheris.Setup(arguments, campaign.try_input, custom_mutator=_mutator(target))
    atheris.Fuzz()


with _CLEAN_UP:
    main()
