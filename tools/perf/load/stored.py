"""Reads what the installation has stored. Each function is run `inside`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext

from endpoints.models import Endpoint, Replica
from fleet.models import Node
from gpulse.alerts.models import Incident
from gpulse.clients.generation_probe import ProbeOutcome
from gpulse.core import heartbeats
from gpulse.core.db.locks import exclusive
from gpulse.core.models import Block, Sample
from gpulse.core.timeseries import store, units
from gpulse.core.timeseries.codec import decode
from tools.perf.load.nodes import endpoint_name, node_name
from tools.perf.load.seeding import moment

_held = ExitStack()


def hold_packing() -> None:
    """Stop packing until this process ends, by holding the job's lock."""
    _held.enter_context(exclusive("history", wait=True))
    if connection.vendor == "postgresql":  # which would take a holder that does nothing for frozen
        with connection.cursor() as cursor:
            cursor.execute("SET idle_session_timeout = 0")


def copies_of_reports(run_ids: Sequence[str], since: float) -> tuple[int, int]:
    """Return how many reports of these runs are in history, and how many duplicates there are."""
    runs, copies = {store.sample("", moment(0), {}, run_id, 0).run for run_id in run_ids}, Counter[tuple[int, int]]()
    with exclusive("history", wait=True):
        copies.update(Sample.objects.values_list("run", "sequence").iterator())
        blocks = Block.objects.filter(step_ms=units.RAW, start_ms__gt=1000 * since - units.WINDOW_MS)
        for data in blocks.filter(series__startswith="node:").values_list("data", flat=True).iterator():
            rows = decode(bytes(data), {units.RUN, units.SEQUENCE}).rows()
            copies.update((row[units.RUN], row[units.SEQUENCE]) for row in rows)
    counts = [count for (run, _), count in copies.items() if run in runs]
    return len(counts), sum(counts) - len(counts)


def nodes_yet_to_report() -> int:
    return Node.objects.filter(last_seen=None).count()


def has_evaluated() -> bool:
    return heartbeats.last_beat(heartbeats.EVALUATION) is not None


def packed_windows() -> int:
    """Return which windows of the nodes' history are packed."""
    return Block.objects.filter(step_ms=units.RAW, series__startswith="node:").count()


def open_incidents() -> Counter[str]:
    return Counter(Incident.objects.filter(resolved_at=None).values_list("rule", flat=True))


def serving_and_linked() -> int:
    return Replica.objects.filter(state="serving", engines__isnull=False).distinct().count()


def probe_ttfts_ms(numbers: Sequence[int], start: float, end: float) -> list[tuple[int, float, float]]:
    """Return the endpoint's number, the time and the TTFT of each probe that gpulse stored for these endpoints."""
    number_of = {endpoint_name(number): number for number in numbers}
    return [
        (number_of[replica.endpoint.name], probe.at.timestamp(), probe.result.ttft_ms)
        for replica in Replica.objects.filter(endpoint__name__in=number_of).select_related("endpoint")
        for probe in replica.observation.probes
        if start <= probe.at.timestamp() < end and probe.result.outcome == ProbeOutcome.ANSWERED
    ]


def query_counts(views: Mapping[str, Sequence[str]], cookie: str) -> dict[str, int]:
    """Return each page's query count, over all its requests. The caches are empty, which is the worst case."""
    client, counts = Client(headers={"Cookie": cookie}), {}
    for name, routes in views.items():
        with CaptureQueriesContext(connection) as queries:
            statuses = {client.get(route).status_code for route in routes}
        if statuses == {200}:
            counts[name] = len(queries)
    return counts


def shrink_fleet(nodes: int, endpoints: int) -> None:
    Endpoint.objects.filter(name__gte=endpoint_name(endpoints)).delete()
    Node.objects.filter(name__gte=node_name(nodes)).delete()


def table_bytes(table: str) -> int:
    """Return the tables' size, with their indexes and free space."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_total_relation_size(%s)", [table])
        return int(cursor.fetchone()[0])


def drop_points() -> None:
    Sample.objects.all().delete()


def block_bytes() -> tuple[int, int]:
    """Return the size of the raw blocks and of the rollups, without row and page overhead."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT step_ms = %s, sum(length(data)) FROM core_block GROUP BY 1", [units.RAW])
        sizes = dict(cursor.fetchall())
    return int(sizes[True]), int(sizes[False])


def empty_history() -> None:
    with connection.cursor() as cursor:
        cursor.execute("TRUNCATE core_sample, core_block")
