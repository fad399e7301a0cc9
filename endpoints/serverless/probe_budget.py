"""Works out from `daily_probe_budget` how long a probe job may live, its worst-case cost, and how many fit in a day."""

from dataclasses import dataclass
from datetime import timedelta

from endpoints.spec import Timing
from gpulse.clients.platforms.runpod.details import RunPodConfig
from gpulse.clients.platforms.runpod.jobs import EXECUTION_TIMEOUT
from gpulse.clients.platforms.settings import RunPodSettings

_DEFAULT_IDLE_TIMEOUT_SECONDS = 5
_MIN_TTL = timedelta(seconds=10)
_USEFUL_TTL = timedelta(minutes=2)
_MAX_JOBS_PER_DAY = 24
_HOUR = timedelta(hours=1)
_DAY = timedelta(days=1)


@dataclass(frozen=True)
class ProbeBudget:
    ttl: timedelta
    worst_case: float
    jobs_per_day: int  # 0 if the budget does not cover even one job

    @property
    def spacing(self) -> timedelta:
        return _DAY / max(self.jobs_per_day, 1)


def plan_probe_budget(settings: RunPodSettings, timing: Timing, setup: RunPodConfig) -> ProbeBudget:
    """Budget for the worst case: a worker starts up for the job's whole TTL, runs it at the last moment, then idles."""
    assert settings.daily_probe_budget and settings.price_per_hour
    idle_seconds = _DEFAULT_IDLE_TIMEOUT_SECONDS if setup.idle_timeout_seconds is None else setup.idle_timeout_seconds
    run_and_idle = EXECUTION_TIMEOUT + timedelta(seconds=min(idle_seconds, _DAY.total_seconds()))
    affordable = timedelta(seconds=int(3600 * min(settings.daily_probe_budget / settings.price_per_hour, 1e6)))
    ttl = max(min(timing.start_timeout, _DAY, max(affordable - run_and_idle, _USEFUL_TTL)), _MIN_TTL)
    billed = ttl + run_and_idle
    return ProbeBudget(ttl, settings.price_per_hour * (billed / _HOUR), min(affordable // billed, _MAX_JOBS_PER_DAY))
