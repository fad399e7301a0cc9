from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from endpoints import history
from endpoints.observations.observation import Observation
from gpulse.clients.generation_probe import Generation, ProbeOutcome
from gpulse.clients.health_check import Health, HealthCheck
from gpulse.clients.metrics import Metrics, SchedulerMetrics

OURS = Generation(outcome=ProbeOutcome.ANSWERED, prompt_tokens=40, tokens=8, ttft_ms=20, itl_ms=10, total_ms=90)
RATES = ("tokens_per_second", "prompt_tokens_per_second", "requests_per_second")


class Engine:
    """Counts every request alike, and is read every ten seconds."""

    def __init__(self):
        self.now, self.seen = datetime.now(UTC), Observation()
        self.load = SchedulerMetrics(**{name: 0 for name in SchedulerMetrics.model_fields if name != "activity"})
        self.read()

    def count(self, prompts=0, tokens=0, ended=0, ttft=0.02):
        rises = {"prompt_tokens": 40 * prompts, "generation_tokens": tokens, "completed": ended}
        rises |= {"ttft_count": prompts, "ttft_seconds_sum": prompts * ttft, "running": prompts - ended}
        rises |= {"itl_count": tokens - prompts, "itl_seconds_sum": (tokens - prompts) * 0.01}
        self.load = self.load.model_copy(update={name: getattr(self.load, name) + rises[name] for name in rises})

    def send(self):
        self.seen.own = self.seen.own.sending(8, self.now + timedelta(minutes=1))

    def end(self, result=OURS):
        self.seen.add_generation(result, self.now, self.now + timedelta(seconds=1))

    def read(self):
        self.now += timedelta(seconds=10)
        earlier = self.seen.model_copy()
        self.seen.add_check(HealthCheck(health=Health.OK, metrics=Metrics(loads={"0": self.load})), self.now)
        return history.check_sample(SimpleNamespace(check_series=""), earlier, self.seen, self.now)


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(history, "_sample", lambda series, at, values, units: values)
    return Engine()


def is_idle(values):
    zeros, nones = (*RATES, "running", "waiting"), ("served_ttft_ms", "served_itl_ms")
    return all(values[name] == 0 for name in zeros) and all(values[name] is None for name in nones)


def test_an_idle_endpoint_charts_as_idle(engine):
    for _ in range(3):
        engine.send(), engine.count(1, 8, 1), engine.end()
        assert is_idle(engine.read())


def test_a_reading_in_the_middle_of_a_probe_is_idle_too(engine):
    engine.send(), engine.count(1, 3)
    assert is_idle(engine.read())
    engine.count(0, 5, 1), engine.end()
    assert is_idle(engine.read())


def test_the_users_share_is_what_is_left(engine):
    engine.send(), engine.count(1, 8, 1), engine.end(), engine.count(2, 100, 1, ttft=0.5)
    values = engine.read()
    assert [values[name] for name in (*RATES, "running", "served_ttft_ms")] == pytest.approx([10, 8, 0.1, 1, 500])


def test_a_probe_that_got_nothing_takes_nothing_from_the_users(engine):
    engine.send(), engine.end(Generation(outcome=ProbeOutcome.UNANSWERED)), engine.count(1, 100, 1)
    assert engine.read()["tokens_per_second"] == 10


def test_a_probe_that_the_counters_never_show_is_forgotten(engine):
    engine.send(), engine.end(), engine.read(), engine.read(), engine.count(1, 100, 1)
    assert engine.read()["tokens_per_second"] == 10


def test_a_counter_reset_is_a_restart_and_no_rate(engine):
    engine.count(1, 100, 1), engine.read()
    engine.load = engine.load.model_copy(update={"generation_tokens": 5})
    assert (engine.read().get("requests_per_second"), len(engine.seen.restarts)) == (None, 1)
