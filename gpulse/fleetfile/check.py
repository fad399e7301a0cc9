"""Implements `gpulse check`: monitors a fleet file's endpoints as the server would, until each one's state is final.

It needs an empty database.
"""

import asyncio
import time
from dataclasses import replace
from datetime import datetime, timedelta

from django.db import connections, transaction
from django.utils import timezone

from endpoints.models import DiscoveryRule, Endpoint, Replica, State
from endpoints.probe_policy import why_not_checked
from endpoints.snapshot import EndpointView
from endpoints.snapshot_loader import load_snapshot
from endpoints.spec import EndpointSpec, Timing
from fleet.models import Node
from gpulse.alerts.evaluation.evaluate import evaluate
from gpulse.alerts.models import Incident
from gpulse.alerts.rules.memory_mismatch import MemoryMismatch
from gpulse.alerts.settings import AlertSettings
from gpulse.clients.addresses import is_billed
from gpulse.clients.platforms.base import PlatformError, QueueCounts
from gpulse.common.durations import describe_duration
from gpulse.common.errors import InputError
from gpulse.fleetfile.apply import apply_fleet
from gpulse.fleetfile.check_objectives import ObjectiveVerdicts, judge_objectives
from gpulse.fleetfile.check_progress import needs_second_probe, pending_reason
from gpulse.fleetfile.check_report import HEALTHY, CheckedEndpoint, CheckedNode, FleetCheckReport, describe, findings_of
from gpulse.fleetfile.fleet_file import FleetFile
from probes.discovery import claim_rules, record_run
from probes.process import PROBE_PROCESS
from probes.tasks import dispatch_probes, record_polls

_TICK_SECONDS = 0.2
_INTERVAL = timedelta(seconds=2)
_SECOND = timedelta(seconds=1)
_GRACE = timedelta(seconds=30)  # added to `stuck_after`, to allow for the first and last readings
_BILLED_PROBE_SKIPPED = "not probed: a request to RunPod can wake a billed worker, and `gpulse check` never sends one"


def check_fleet(file: FleetFile, timeout: timedelta | None) -> FleetCheckReport:
    """Apply the file without its receivers, monitor its endpoints for up to `timeout`, and report on each."""
    given, defaults = file.fleet, file.fleet.defaults or Timing()
    if not (given.endpoints or any(rule.kubernetes for rule in given.discover)):
        raise InputError(f"{file.path} lists no endpoints" + (", and no kubernetes rule" if given.discover else ""))
    alerts = (given.alerts or AlertSettings()).model_copy(update={"pending": timedelta(0)})
    specs = [_with_short_intervals(without_billed_probes(spec), defaults) for spec in given.endpoints]
    apply_fleet(replace(file, fleet=given.model_copy(update={"alerts": alerts, "endpoints": specs, "receivers": []})))
    specs = [*given.endpoints, *_discover(defaults)]
    if not specs:
        raise InputError(f"{file.path} lists no endpoints, and its rules find none")

    limit = timeout or max(spec.stuck_after or defaults.stuck_after for spec in specs) + _GRACE
    check = _FleetCheck(specs, limit)
    try:
        while not check.poll(timezone.now()):
            record_polls()
            dispatch_probes()
            time.sleep(_TICK_SECONDS)
        return check.report()
    finally:
        PROBE_PROCESS.stop()
        connections.close_all()


def _discover(defaults: Timing) -> list[EndpointSpec]:
    """Run each `kubernetes` rule once, and return the specs of the endpoints that were found."""
    for job in claim_rules(timezone.now()):
        if job.rule.spec.kubernetes:
            try:
                result = asyncio.run(job.request())
            except PlatformError as error:
                result = error
            record_run(job, result, job.claimed_at)
    if failed := DiscoveryRule.objects.exclude(last_error="").first():
        raise InputError(f"the discovery rule {failed.name} failed: {failed.last_error}")
    found = list(Endpoint.objects.exclude(discovery_key=""))
    for row in found:
        timing = _with_short_intervals(row.spec, defaults).model_dump(
            mode="json", include={"interval", "probe_interval"}
        )
        Endpoint.objects.filter(pk=row.pk).update(settings=row.settings | timing)
    return [row.spec for row in found]


def _wants_billed_probe(spec: EndpointSpec) -> bool:
    urls = [*(target.url for target in spec.targets), *filter(None, [spec.url])]
    return spec.probe == "generate" and (spec.runpod is not None or any(map(is_billed, urls)))


def without_billed_probes(spec: EndpointSpec) -> EndpointSpec:
    """Return the spec without probes that cost money, since a one-off command cannot track a daily budget."""
    runpod = spec.runpod and spec.runpod.model_copy(update={"daily_probe_budget": None})
    return spec.model_copy(update={"runpod": runpod, "probe": "auto" if _wants_billed_probe(spec) else spec.probe})


def _with_short_intervals(spec: EndpointSpec, defaults: Timing) -> EndpointSpec:
    stuck_after = spec.stuck_after or defaults.stuck_after
    interval = min(spec.interval or defaults.interval, _INTERVAL)
    probe_interval = max(min(spec.probe_interval or defaults.probe_interval, stuck_after / 2), _SECOND)
    return spec.model_copy(update={"interval": interval, "probe_interval": probe_interval})


class _FleetCheck:
    def __init__(self, specs: list[EndpointSpec], limit: timedelta) -> None:
        self._specs = {spec.name: spec for spec in specs}
        self._limit = limit
        self._ends_at = time.monotonic() + limit.total_seconds()
        self._settled: dict[str, CheckedEndpoint] = {}
        self._first_queues: dict[str, QueueCounts] = {}
        self._retried: set[int] = set()
        self._retried_as_slow: set[tuple[int, int]] = set()  # a replica, and how many probes it had had
        self._watched_since: dict[str, datetime] = {}

    @transaction.atomic  # so that the rules and this method see the same probe results
    def poll(self, now: datetime) -> bool:
        """Evaluate the rules, record each endpoint whose state is final, and return whether the check is over."""
        is_late = time.monotonic() >= self._ends_at
        evaluate(now)
        snapshot, incidents = load_snapshot(now), list(Incident.objects.filter(resolved_at=None))
        for view in snapshot.endpoints:
            if (name := view.row.name) in self._settled:
                continue
            if (reading := view.row.platform.snapshot) and reading.queue:
                self._first_queues.setdefault(name, reading.queue)
            pending = pending_reason(view, self._first_queues.get(name))
            if pending and not is_late:
                self._retry_failed_probes(view, now)
                continue
            watched = now - self._watched_since.setdefault(name, now)
            objectives = judge_objectives(view, now, watched, is_late=is_late)
            self._retry_slow_probes(objectives, now)
            if objectives.is_final or is_late:
                self._settled[name] = _with_objectives(self._verdict(view, incidents, pending), objectives)
                _stop_checking(view.row)
        are_nodes_read = all(node.report or node.scrape_trouble for node in snapshot.nodes)
        return is_late or (len(self._settled) == len(self._specs) and are_nodes_read)

    def _retry_failed_probes(self, view: EndpointView, now: datetime) -> None:
        for server in (*view.replicas, *filter(None, [view.gateway])):
            if needs_second_probe(server.observation) and server.row.pk not in self._retried:
                self._retried.add(server.row.pk)
                Replica.objects.filter(pk=server.row.pk).update(generation_due_at=now)

    def _retry_slow_probes(self, objectives: ObjectiveVerdicts, now: datetime) -> None:
        for server in objectives.to_probe_again:
            if (attempt := (server.row.pk, len(server.observation.probes))) not in self._retried_as_slow:
                self._retried_as_slow.add(attempt)
                Replica.objects.filter(pk=server.row.pk).update(generation_due_at=now)

    def _verdict(self, view: EndpointView, incidents: list[Incident], pending: str | None) -> CheckedEndpoint:
        spec = self._specs[view.row.name]
        is_unprobed = not spec.platform and all(why_not_checked(replica.row) for replica in view.replicas)
        verdict = describe(view, incidents, skipped=is_unprobed and not _wants_billed_probe(spec))
        if is_unprobed and not verdict.skipped:
            verdict.reason = _BILLED_PROBE_SKIPPED
            for replica in verdict.replicas:
                replica.reason = _BILLED_PROBE_SKIPPED
        # A CI gate must not pass while the platform cannot be read.
        if view.row.platform.error and verdict.state in HEALTHY:
            verdict.state = State.UNKNOWN
        if pending and verdict.state in (*HEALTHY, State.UNKNOWN):
            verdict.state, verdict.reason = (
                State.UNKNOWN,
                f"no verdict within {describe_duration(self._limit)}: {pending}",
            )
        return verdict

    def report(self) -> FleetCheckReport:
        incidents = list(Incident.objects.filter(resolved_at=None))
        endpoints = [self._settled[name] for name in self._specs]
        # Refresh the MemoryMismatch findings. That rule also uses exporters and other endpoints, which may have
        # responded after this endpoint's state was recorded.
        for verdict in endpoints:
            own = [finding for finding in verdict.findings if finding.rule != MemoryMismatch.name]
            late = [
                incident
                for incident in incidents
                if (incident.rule, incident.endpoint) == (MemoryMismatch.name, verdict.name)
            ]
            verdict.findings = findings_of([*own, *late])
        nodes = [
            CheckedNode(
                name=node.name,
                problem=node.scrape_detail or (None if node.report else "it has not responded"),
                findings=findings_of(
                    incident for incident in incidents if (incident.node, incident.endpoint) == (node.name, None)
                ),
            )
            for node in Node.objects.all()
        ]
        skipped = [rule.name for rule in DiscoveryRule.objects.all() if not rule.spec.kubernetes]
        return FleetCheckReport(endpoints=endpoints, nodes=nodes, skipped_rules=skipped)


def _with_objectives(verdict: CheckedEndpoint, objectives: ObjectiveVerdicts) -> CheckedEndpoint:
    findings = findings_of([*verdict.findings, *objectives.missed.values()])
    return verdict.model_copy(update={"findings": findings, "missed_objectives": list(objectives.missed)})


def _stop_checking(endpoint: Endpoint) -> None:
    Endpoint.objects.filter(pk=endpoint.pk).update(platform_due_at=None)
    Replica.objects.filter(endpoint=endpoint).update(check_due_at=None, generation_due_at=None)
