"""What a daily budget buys: how long a probe job may live, what it costs at worst, and how often one may go."""

from dataclasses import dataclass
from datetime import timedelta

from endpoints.spec import Timing
from gpulse.clients.platforms.runpod.details import RunPodConfig
from gpulse.clients.platforms.runpod.jobs import EXECUTION_TIMEOUT
from gpulse.clients.platforms.settings import RunPodSettings

_DEFAULT_IDLE_TIMEOUT_SECONDS = 5
_MIN_TTL, _USEFUL_TTL = timedelta(seconds=10), timedelta(minutes=2)
_MAX_JOBS_PER_DAY = 24
_HOUR, _DAY = timedelta(hours=1), timedelta(days=1)


@dataclass(frozen=True)
class ProbeBudget:
    ttl: timedelta
    worst_case: float
    jobs_per_day: int  # 0 where the budget does not cover one

    @property
    def spacing(self) -> timedelta:
        return _DAY / max(self.jobs_per_day, 1)


def plan_probe_budget(settings: RunPodSettings, timing: Timing, setup: RunPodConfig) -> ProbeBudget:
    """At worst one worker starts for the job's whole life, takes it at the last moment, and then idles."""
    assert settings.daily_probe_budget and settings.price_per_hour
    idle_seconds = _DEFAULT_IDLE_TIMEOUT_SECONDS if setup.idle_timeout_seconds is None else setup.idle_timeout_seconds
    afterwards = EXECUTION_TIMEOUT + timedelta(seconds=min(idle_seconds, _DAY.total_seconds()))
    bought = timedelta(seconds=int(3600 * min(settings.daily_probe_budget / settings.price_per_hour, 1e6)))
    ttl = max(min(timing.start_timeout, _DAY, max(bought - afterwards, _USEFUL_TTL)), _MIN_TTL)
    billed = ttl + afterwards
    return ProbeBudget(ttl, settings.price_per_hour * (billed / _HOUR), min(bought // billed, _MAX_JOBS_PER_DAY))
