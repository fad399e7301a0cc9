"""A rule that keeps failing leaves a blind spot, although evaluation as a whole goes on."""

import pytest
from django.db import OperationalError

from gpulse.alerts.evaluation import evaluate as evaluation
from gpulse.alerts.evaluation.evaluate import Evaluator
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import AlertFinding
from gpulse.alerts.rules.latency import Latency
from gpulse.alerts.rules.stuck_queue import StuckQueue

UNSTORABLE = AlertFinding("odd", Severity.CRITICAL, "", [], "", figures={"figure": object()})


@pytest.mark.parametrize("evaluate", [lambda *_: 1 / 0, lambda *_: {"subject": UNSTORABLE}], ids=["raises", "unstored"])
def test_a_rule_that_keeps_failing_pages_once_until_it_works_again(rig, pager, monkeypatch, evaluate):
    with monkeypatch.context() as broken:
        broken.setattr(StuckQueue, "evaluate", evaluate)
        rig.run(90)
        rig.evaluator = Evaluator()
        rig.run(30)
    assert pager.heard() == [("rule-failing", "open")]
    assert (pager.last["severity"], "stuck-queue" in pager.last["summary"]) == ("critical", True)
    rig.run(40)
    assert pager.heard() == [("rule-failing", "open"), ("rule-failing", "resolved")]


@pytest.mark.parametrize(("seconds", "severities"), [(30, []), (90, ["warning"])])
def test_a_rule_that_is_not_about_outages_warns_after_a_minute(rig, pager, monkeypatch, seconds, severities):
    with monkeypatch.context() as broken:
        broken.setattr(Latency, "evaluate", lambda *_: 1 / 0)
        rig.run(seconds)
    rig.run(60)
    assert [page.incident["severity"] for page in pager.pages if page.incident["state"] == "open"] == severities


def test_a_pass_that_the_database_broke_off_is_no_failure_of_its_rules(rig, pager, monkeypatch):
    def fail(*_):
        raise OperationalError

    monkeypatch.setattr(Latency, "evaluate", lambda *_: 1 / 0)
    rig.run(90)
    with monkeypatch.context() as broken, pytest.raises(OperationalError):
        broken.setattr(evaluation, "notify", fail)
        rig.run(5)
    rig.run(30)
    assert [page.incident["severity"] for page in pager.pages] == ["warning"]
