"""Loads, locks and saves replicas for probing, without fetching or parsing a row that this process has cached."""

from collections.abc import Iterable, Sequence

from django.db.models import QuerySet

from endpoints.models import Replica
from endpoints.snapshot_loader import ENDPOINTS, REPLICAS
from gpulse.core.db import bulk
from gpulse.core.models import Sample
from gpulse.core.timeseries import store

DUE_FIELDS = ["check_due_at", "generation_due_at"]


def replicas(wanted: QuerySet[Replica]) -> list[Replica]:
    """Return copies of the replicas, with their endpoints and current due times.

    The copies share their observations with the cache, so use `editable_copy` before changing one.
    """
    # Always lock in the same order, so that two processes with overlapping rows do not deadlock.
    found = list(wanted.order_by("pk").values_list("pk", "row_version", *DUE_FIELDS))
    known = {row.pk: row for row in REPLICAS.find(columns[:2] for columns in found)}
    # Read after the replicas, so that a replica which an edit has made due is never seen with the earlier settings.
    endpoints = ENDPOINTS.read() if found else {}
    rows = []
    for pk, _, check_due_at, generation_due_at in found:
        if pk in known and known[pk].endpoint_id in endpoints:
            row = known[pk].copy()
            row.check_due_at, row.generation_due_at = check_due_at, generation_due_at
            row._state.fields_cache = {"endpoint": endpoints[row.endpoint_id]}
            rows.append(row)
    return rows


def locked(wanted: QuerySet[Replica], *, skip_locked: bool = False) -> list[Replica]:
    """Return the replicas, with their rows locked until the transaction ends."""
    return replicas(wanted.select_for_update(skip_locked=skip_locked, no_key=True, of=["self"]))


def editable_copy(row: Replica) -> Replica:
    """Return a copy whose observation may be changed. A shallow copy is enough: its methods replace whole fields."""
    copy = row.copy()
    copy.observation, copy._state.fields_cache = row.observation.model_copy(), {"endpoint": row.endpoint}
    return copy


def save(rows: Sequence[Replica], samples: Iterable[Sample]) -> None:
    """Save locked rows whose `observation_json` is set, and put them in this process's row cache."""
    bulk.update(rows, ["observation_json", *DUE_FIELDS])
    store.add(samples)
    REPLICAS.offer(row.copy() for row in rows)
