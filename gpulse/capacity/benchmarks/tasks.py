"""Periodic jobs that start queued runs, expire stale ones, and store finished runs' charts."""

from django.db import connection
from django.utils import timezone

from gpulse.capacity.benchmarks.charts import copy_charts
from gpulse.capacity.benchmarks.lifecycle import expire_stale_runs, waiting_runs
from gpulse.capacity.benchmarks.supervisor import start_run
from gpulse.capacity.models import Run, RunState
from gpulse.core.db.locks import exclusive


def waiting_run_ids() -> list[int]:
    # This runs every second and nearly always finds nothing, so a raw query first spares building the ORM's.
    with connection.cursor() as cursor:
        if not cursor.execute(f"SELECT 1 FROM {Run._meta.db_table} WHERE state = %s", [RunState.QUEUED]).fetchone():
            return []
    return list(waiting_runs(timezone.now()).values_list("pk", flat=True))


def start_waiting_runs() -> None:
    """Start every queued run in this process.

    This is used only when the server runs its background jobs itself. With Celery, runs have a queue of their own.
    """
    for run_id in waiting_run_ids():
        start_run(run_id)


def maintain_runs() -> None:
    expire_stale_runs(timezone.now())
    with exclusive("run-charts") as held:
        if held:
            copy_charts(timezone.now())
