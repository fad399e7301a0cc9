"""gpulse's own health: /healthz, the response to a server error, and the problems shown in the banner."""

import shutil
import sys
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.db import DatabaseError, connection
from django.db import Error as AnyDatabaseError
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils import timezone

from fleet.ingest.availability import http_ingest
from fleet.ingest.backlog import queue_state
from fleet.ingest.reports import heartbeat_name
from fleet.models import Transport
from gpulse.common.durations import describe_duration
from gpulse.core import heartbeats
from gpulse.core.db.outages import Outage, classify_outage
from gpulse.protocol.envelope import REPORT_PATH

SELF_CHECK_SECONDS = 2
_MAX_LAG = timedelta(seconds=10)
_MIN_FREE_BYTES = 1024 * 1024
_STARTED_AT = timezone.now()
_CONSEQUENCES = {
    Outage.DATABASE_AWAY: "nothing is stored or evaluated, and no alert is sent. Reports are kept until it is back",
    Outage.DISK_FULL: "nothing new is stored, and no alert is sent. Reports are kept until there is room",
    Outage.REDIS_AWAY: "agents report by HTTP(S), and no benchmark can start. Alerting does not need Redis",
    Outage.REDIS_FULL: "agents report by HTTP(S), and no benchmark can start",
    Outage.OVERLOADED: "some are turned away. Their agents keep them, and send them later",
}


class SelfMonitor:
    """Holds gpulse's own problems for the banner, in memory because the database may be the problem."""

    _problems: tuple[str, ...] = ()
    _check_started_at: float | None = None

    @property
    def problems(self) -> tuple[str, ...]:
        since = self._check_started_at
        # Only a hung database can make a check take this long.
        is_stuck = since is not None and time.monotonic() - since > _MAX_LAG.total_seconds()
        return (_sentence(Outage.DATABASE_AWAY),) if is_stuck else self._problems

    def check_own_health(self) -> None:
        self._check_started_at = time.monotonic()
        try:
            self._problems = tuple(own_problems(timezone.now()))
        finally:
            self._check_started_at = None


self_monitor = SelfMonitor()


def own_problems(now: datetime) -> Iterator[str]:
    """Yield a sentence for each of gpulse's own problems.

    If the database has an outage, only the outages are yielded, since the other problems (overload, late reports and
    stalled evaluation) would be its symptoms.
    """
    outage, evaluated_at, ingested_at = _disk_outage(), None, None
    try:
        evaluated_at = heartbeats.last_beat(heartbeats.EVALUATION)
        ingested_at = heartbeats.last_beat(heartbeat_name(Transport.CELERY)) if settings.REDIS_URL else None
    except AnyDatabaseError as error:
        connection.close()
        outage = outage or classify_outage(error) or Outage.DATABASE_AWAY
    waiting, redis_outage = queue_state()
    yield from map(_sentence, filter(None, (outage, redis_outage)))
    if outage:
        return
    if http_ingest.failure() == Outage.OVERLOADED:
        yield _sentence(Outage.OVERLOADED)
    if waiting and ingested_at and now - ingested_at > _MAX_LAG:
        lag = describe_duration(now - ingested_at)
        yield f"gpulse is behind: {waiting:,} report(s) wait in Redis, and no worker has emptied it for {lag}."
    if not heartbeats.is_recent(evaluated_at or _STARTED_AT, now, _MAX_LAG):
        yield _not_evaluating()


def _not_evaluating() -> str:
    return f"gpulse is not evaluating the fleet: check its {'workers' if settings.REDIS_URL else 'log'}."


def _sentence(outage: Outage) -> str:
    return f"{outage[0].upper()}{outage[1:]}, so {_CONSEQUENCES[outage]}."


def _disk_outage() -> Outage | None:
    if http_ingest.failure() == Outage.DISK_FULL:
        return Outage.DISK_FULL
    if connection.vendor != "sqlite":
        return None
    try:
        free = shutil.disk_usage(Path(connection.settings_dict["NAME"]).parent).free
    except OSError:
        return Outage.DISK_FULL
    return Outage.DISK_FULL if free < _MIN_FREE_BYTES else None


@login_not_required
def healthz(request: HttpRequest) -> HttpResponse:
    """Say whether this process can serve pages, and with `?check=evaluation` also whether the rules are running.

    By default a stopped evaluation gives 200, or a load balancer would drop every process that could show the banner.
    """
    try:
        evaluated_at = heartbeats.last_beat(heartbeats.EVALUATION)
    except DatabaseError:
        return HttpResponse("the database is not responding\n", "text/plain", status=503)
    if request.GET.get("check") == "evaluation" and not heartbeats.is_recent(evaluated_at, timezone.now()):
        return HttpResponse(f"{_not_evaluating()}\n", "text/plain", status=503)
    return HttpResponse("ok\n", "text/plain")


def server_error(request: HttpRequest) -> HttpResponse:
    """Respond to an unhandled exception, without using the database, which may be the cause."""
    detail, status = "gpulse could not answer; its log says why, and /healthz whether its database is up", 500
    if outage := classify_outage(sys.exception()):
        detail, status = f"gpulse cannot do this now: {outage}", 503
        if request.path == REPORT_PATH:
            http_ingest.note_failure(outage)
    if request.path.startswith("/api/"):
        return JsonResponse({"detail": detail}, status=status)
    return HttpResponse(f"{detail}\n", "text/plain", status=status)
