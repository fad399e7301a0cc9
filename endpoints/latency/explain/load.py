"""Explains a span, or a slowdown that is going on, from an endpoint's stored history."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from endpoints.latency.explain.advice import common_version
from endpoints.latency.explain.core import SpanAnalysis
from endpoints.latency.explain.detection import Latency, onset_of
from endpoints.latency.explain.gpu_history import Span, gpu_histories
from endpoints.latency.explain.inputs import Comparison, GpuHistory, ReplicaHistory
from endpoints.latency.explain.steps import Steps
from endpoints.latency.explain.traffic_history import SteppedTraffic, TrafficLoader
from endpoints.latency.history import added_prefill_replicas, serving_replicas
from endpoints.models import Change, Replica
from endpoints.snapshot import EndpointView
from fleet.models import Engine, Node
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import Launch
from gpulse.protocol.explanation import Explanation

_MAX_NODES = 8  # whose GPUs' history is read
_MAX_CHANGES = 20
_CHANGE_DELAY = timedelta(minutes=1)  # a change may be recorded this long after its effect began
_MAX_DETECTION_DELAY = timedelta(minutes=10)  # a rule notices a slowdown within this time
_ONSET_MARGIN = timedelta(minutes=3)
_MAX_ONGOING_SPAN = timedelta(minutes=15)


def explain_span(endpoint: EndpointView, start: datetime, end: datetime, now: datetime) -> Explanation:
    """Explain why the endpoint was slower from `start` to `end` than it was before.

    If gpulse saw no traffic before the span, a slowdown that began within it is compared with the span's earlier part.
    Of prefill and decode replicas, the role that slowed down more is explained.
    """
    span = (start, min(end, now))
    explanation = _explain_replicas(endpoint, span, of_prefill=False)
    if not (endpoint.added_prefill and added_prefill_replicas(endpoint.row, start)):
        return explanation
    prefill = _explain_replicas(endpoint, span, of_prefill=True)
    if _slowdown_size(prefill) > _slowdown_size(explanation):
        prefill.summary = f"At its prefill replicas: {prefill.summary}"
        return prefill
    explanation.summary = f"At its decode replicas: {explanation.summary}"
    return explanation


def _slowdown_size(explanation: Explanation) -> tuple[bool, float]:
    """Return whether it found a slowdown, and how much that added to a request's mean time."""
    added = sum(phase.during_ms - (phase.before_ms or 0) for phase in explanation.phases)
    return (True, added) if explanation.causes else (False, 0)


def _explain_replicas(endpoint: EndpointView, span: Span, *, of_prefill: bool) -> Explanation:
    stored = _StoredSpan(endpoint, span[0], span, of_prefill=of_prefill)
    explanation = stored.explain()
    if explanation.verdict == "cannot-tell" and (began_at := stored.onset()):
        later = _StoredSpan(endpoint, began_at, (began_at, span[1]), of_prefill=of_prefill).explain()
        return later if later.causes else explanation
    return explanation


def explain_slowdown(
    endpoint: EndpointView, noticed_at: datetime, now: datetime, latency: Latency | None
) -> Explanation:
    """Explain an ongoing slowdown against the time before it began or, if it was no faster then, as it is."""
    start = noticed_at - _MAX_DETECTION_DELAY - _ONSET_MARGIN
    loader = TrafficLoader(serving_replicas([endpoint.row.pk], start), endpoint.timing.interval)
    around = loader.span(start, min(noticed_at + _ONSET_MARGIN, now))
    onset = onset_of(Steps.of((around if around.has_latencies else loader.with_probes(around)).replicas))
    began_at = noticed_at - _ONSET_MARGIN if onset is None else around.time_of(onset)
    stored = _StoredSpan(endpoint, began_at, (max(began_at, now - _MAX_ONGOING_SPAN), now))
    explanation = stored.explain(latency)
    return explanation if explanation.causes and not stored.was_queued else stored.explain_as_it_is(latency)


class _StoredSpan:
    """A span of an endpoint's history, and the time before `baseline_end`."""

    def __init__(self, endpoint: EndpointView, baseline_end: datetime, span: Span, *, of_prefill: bool = False) -> None:
        self._endpoint, self._span = endpoint, span
        since = baseline_end - max(span[1] - span[0], timedelta(hours=2))
        self._replicas = (
            added_prefill_replicas(endpoint.row, since) if of_prefill else serving_replicas([endpoint.row.pk], since)
        )
        loader = TrafficLoader(self._replicas, endpoint.timing.interval)
        during = loader.span(*span)
        before = loader.leading_up_to(baseline_end, during)
        is_probed = not (during.has_latencies or before.has_latencies or _has_histograms(self._replicas))
        if is_probed:
            before, during = loader.with_probes(before), loader.with_probes(during)
        self._comparison = Comparison(
            [
                ReplicaHistory(endpoint.replica_labels.get(replica.key, replica.key), earlier, later)
                for replica, earlier, later in zip(self._replicas, before.replicas, during.replicas, strict=True)
            ],
            endpoint.engine,
            config_format=endpoint.config_format or ConfigFormat.FLAGS,
            is_probed=is_probed,
        )
        self._analysis = SpanAnalysis(self._comparison)
        self._during = during
        self.was_queued = self._analysis.was_queued
        self._baseline = _times(before, self._analysis.baseline)
        self._slow_span = _times(during, self._analysis.slow_steps) or span

    def onset(self) -> datetime | None:
        step = onset_of(Steps.of(self._during.replicas))
        return None if step is None else self._during.time_of(step)

    def explain(self, latency: Latency | None = None) -> Explanation:
        comparison = self._with_context(self._baseline) if self._analysis.may_be_slower else self._comparison
        return self._dated(self._analysis.explain(comparison, latency), self._baseline)

    def explain_as_it_is(self, latency: Latency | None) -> Explanation:
        return self._dated(self._analysis.explain_as_it_is(self._with_context(None), latency), None)

    def _dated(self, explanation: Explanation, baseline: Span | None) -> Explanation:
        explanation.start, explanation.end = self._span
        explanation.baseline_start, explanation.baseline_end = baseline or (None, None)
        return explanation

    def _with_context(self, baseline: Span | None) -> Comparison:
        """Return the comparison with launch settings, GPUs and changes, which only a slow span needs."""
        launches = self._launches()
        gpus = self._gpus(launches, baseline)
        replicas = [
            replace(history, launch=self._launch(row, launches[row.pk]), gpus=gpus[row.pk])
            for row, history in zip(self._replicas, self._comparison.replicas, strict=True)
        ]
        changes = self._changes(baseline) if baseline else []
        return replace(
            self._comparison,
            replicas=replicas,
            version=common_version(self._endpoint.servers),
            changes=[change.summary for change in changes if change.kind != "restart"],
            restarts=[change.summary for change in changes if change.kind == "restart"],
        )

    def _changes(self, baseline: Span) -> list[Change]:
        """Return the changes that came after most of the baseline, and no later than the slowdown. Oldest first."""
        (first, last), (start, end) = baseline, self._slow_span
        since = last - min(last - first, end - start) / 2
        until = min(start + (end - start) / 4, end) + _CHANGE_DELAY
        changes = Change.objects.filter(endpoint=self._endpoint.row.pk, at__range=(since, until))
        kinds = (changes.filter(kind="restart"), changes.exclude(kind="restart"))
        return [change for of_kind in kinds for change in reversed(of_kind[:_MAX_CHANGES])]

    def _launches(self) -> dict[int, list[Engine]]:
        """Return the launches that each replica ran in the middle of the slowdown, by the replica's id."""
        start, end = self._slow_span
        middle, found = start + (end - start) / 2, defaultdict(list)
        links = Replica.engines.through.objects.filter(replica__in=self._replicas, engine__started_at__lte=middle)
        for link in links.exclude(engine__ended_at__lt=middle).select_related("engine").order_by("engine__started_at"):
            found[link.replica_id].append(link.engine)
        return found

    def _launch(self, replica: Replica, engines: Sequence[Engine]) -> Launch | None:
        if engines:
            return engines[-1].launch
        return next((view.declared_launch for view in self._endpoint.servers if view.row.pk == replica.pk), None)

    def _gpus(self, launches: dict[int, list[Engine]], baseline: Span | None) -> dict[int, list[GpuHistory]]:
        """Return each replica's GPUs by its id. Of many nodes, only those of the slowest replicas are read."""
        declared = {view.row.pk: view for view in self._endpoint.servers}
        holders: dict[int, dict[str, int]] = defaultdict(dict)  # node id -> GPU UUID -> replica id
        for pk in (self._replicas[row].pk for row in self._analysis.slowest_first):
            held = [(engine.node_id, uuid) for engine in launches[pk] for uuid in engine.gpu_uuids]
            for node_id, uuid in held or (
                [(gpu.node_id, gpu.uuid) for gpu in declared[pk].gpus] if pk in declared else []
            ):
                holders[node_id].setdefault(uuid, pk)
        found = defaultdict(list)
        for node in Node.objects.filter(pk__in=list(holders)[:_MAX_NODES]).prefetch_related("gpus"):
            owners = holders[node.pk]
            own = {engine.launch_id for pk in owners.values() if pk in declared for engine in declared[pk].launches}
            for uuid, history in gpu_histories(node, owners, own, baseline, self._slow_span).items():
                found[owners[uuid]].append(history)
        return found


def _times(traffic: SteppedTraffic, steps: tuple[int, int]) -> Span | None:
    return (traffic.time_of(steps[0]), traffic.time_of(steps[1])) if steps[0] < steps[1] else None


def _has_histograms(replicas: Sequence[Replica]) -> bool:
    readings = (replica.observation.metrics for replica in replicas)
    return any(metrics.histograms for metrics in readings if metrics)
