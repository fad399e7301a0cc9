"""Each fuzz target without atheris: on its seeds, on what once failed, and on a few of its own mutations."""

import importlib
import random

import pytest

from gpulse.alerts.rules import RULES
from tools.fuzz.targets import FOUND, TARGETS, reports


@pytest.fixture(params=TARGETS)
def target(request, db):
    return importlib.import_module(f"tools.fuzz.targets.{request.param}")


def test_the_properties_hold_for_the_seeds_and_a_mutation_of_one(target):
    seeds = target.seeds()
    changed = next(filter(None, (target.mutate(seeds[0], random.Random(seed)) for seed in range(100))))
    for data in (*seeds, changed):
        target.check(data)


@pytest.mark.parametrize("path", sorted(FOUND.glob("*/*")), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_an_input_that_once_failed_passes(path, db):
    importlib.import_module(f"tools.fuzz.targets.{path.parent.name}").check(path.read_bytes())


def test_a_rule_that_fails_is_noticed_though_evaluation_goes_on(db, monkeypatch):
    monkeypatch.setattr(type(RULES[0]), "evaluate", lambda *_: 1 / 0)
    monkeypatch.setattr(reports, "_read_pages", lambda: None)
    with pytest.raises(ZeroDivisionError):
        reports.check(b"[{}]")
