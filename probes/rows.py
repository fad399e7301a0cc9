"""Replicas for the prober to change, without loading or parsing one that this process already has."""

from collections.abc import Iterable, Sequence

from django.db.models import QuerySet

from endpoints.models import Replica
from endpoints.snapshot import ENDPOINTS, REPLICAS
from gpulse.core.db import bulk
from gpulse.core.models import Sample
from gpulse.core.timeseries import store

DUE_FIELDS = ["check_due_at", "generation_due_at"]


def replicas(wanted: QuerySet[Replica]) -> list[Replica]:
    """Copies with their endpoints and due times. Their observations are shared: see `draft`."""
    # In one order, so that two processes that lock overlapping rows take turns instead of deadlocking.
    found = list(
        wanted.order_by("pk").values_list("pk", "row_version", "endpoint_id", "endpoint__row_version", *DUE_FIELDS)
    )
    known = {row.pk: row for row in REPLICAS.find(one[:2] for one in found)}
    endpoints = {row.pk: row for row in ENDPOINTS.find({one[2:4] for one in found})}
    ENDPOINTS.offer(endpoints.values())
    rows = []
    for pk, _, endpoint_id, _, check_due_at, generation_due_at in found:
        if pk in known and endpoint_id in endpoints:
            row = known[pk].copy()
            row.check_due_at, row.generation_due_at = check_due_at, generation_due_at
            row._state.fields_cache = {"endpoint": endpoints[endpoint_id]}
            rows.append(row)
    return rows


def locked(wanted: QuerySet[Replica], *, skip_locked: bool = False) -> list[Replica]:
    """Until the transaction ends."""
    return replicas(wanted.select_for_update(skip_locked=skip_locked, no_key=True, of=["self"]))


def editable_copy(row: Replica) -> Replica:
    """A copy whose observation may be changed. A shallow one is enough, since its methods replace whole fields."""
    twin = row.copy()
    twin.observation, twin._state.fields_cache = row.observation.model_copy(), {"endpoint": row.endpoint}
    return twin


def save(rows: Sequence[Replica], samples: Iterable[Sample]) -> None:
    """Locked rows whose `observation_json` has been set. This process's readers get them without a query."""
    bulk.update(rows, ["observation_json", *DUE_FIELDS])
    store.add(samples)
    REPLICAS.offer(row.copy() for row in rows)
