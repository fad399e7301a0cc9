"""One look at a deploy: its verdict from what the replicas have served, and whether they serve at all."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta

from endpoints.changes.history import DeployHistory, as_if_uncached, of_replicas, switches_prefix_cache
from endpoints.changes.like_load import load_points
from endpoints.changes.result import Assessment
from endpoints.changes.rollout import (
    MARKER,
    MARKER_DELAY,
    Rollout,
    changes_prefix_cache,
    is_marker_only,
    is_restart_only,
)
from endpoints.changes.traits import way_back
from endpoints.changes.verdict import LOOK_INTERVAL, MIN_KV_LOSS, PLANNED_LOOK, assess, kv_figure
from endpoints.latency.model.samples import LoadSamples
from endpoints.models import Change, Deploy, Endpoint, Replica, State
from endpoints.snapshot import EndpointView, ReplicaView
from endpoints.state.status import AVAILABLE_STATES, READY_STATES
from gpulse.common.durations import describe_duration
from gpulse.protocol.changes import Figure, Figures, LoadChart, Verdict

PASSING = (Verdict.BETTER, Verdict.UNCHANGED)
_SETTLED = timedelta(minutes=2)  # since the last step of a rollout
_FAILED_FOR = timedelta(minutes=1)
_FAILED_STATES = (State.CRASH_LOOPING, State.STUCK, State.DEGRADED)  # a replica is degraded by wrong output
_MIN_RESTART_KV_LOSS = 0.25  # the same launch gets more or less KV cache, as its compile cache is warm or cold
_WORST_FIRST = (Verdict.WORSE, Verdict.UNDECIDED, Verdict.BETTER, Verdict.UNCHANGED)


class DeployJudge:
    """Judges a deploy as of `now`, or as of the next deploy's start. It notes first requests in the `rollout`."""

    def __init__(
        self, deploy: Deploy, rollout: Rollout, changes: Sequence[Change], endpoint: EndpointView, now: datetime
    ) -> None:
        self._deploy, self._rollout, self._changes, self._endpoint = deploy, rollout, changes, endpoint
        self._now = datetime.fromtimestamp(rollout.ended_at, UTC) if rollout.ended_at else now
        self._history = DeployHistory(deploy, rollout)
        self._since_start = self._history.since_start(self._now)
        self._history.note_first_requests(self._since_start)

    def judge(self) -> tuple[Assessment, LoadChart]:
        assessment, chart = self._compared()
        if not self._rollout.new:
            assessment.reason = "No replica whose traffic gpulse can read has the new setup."
        if assessment.verdict not in PASSING and (undone := self._since_last_loss()):
            # A rollback gives up whatever the bad deploy gained, and its load may be unlike that of the slow time.
            original, original_chart = self._compared(undone)
            if original.verdict not in (Verdict.WORSE, assessment.verdict):
                reason = f"Compared with the time before the last regression: {original.reason}"
                assessment, chart = original.model_copy(update={"reason": reason}), original_chart
        if assessment.verdict != Verdict.WORSE:
            assessment = self._if_serving(assessment)
        if assessment.verdict == Verdict.WORSE:
            assessment.way_back = [f"{step.rstrip('.')}." for step in self._way_back()]
        return assessment, chart

    @property
    def lacks_reference(self) -> bool:
        """Return whether the old setup served no user and is gone, so that waiting can bring no comparison."""
        old = self._history.old(self._since_start)
        is_gone = all(replica.row.pk in self._rollout.new for replica in self._endpoint.replicas)
        return is_gone and not old.is_serving.any()

    def _since_last_loss(self) -> list[int]:
        """Return the earlier deploys, back to the last whose loss was still there when this one began."""
        began = self._deploy.started_at.timestamp() - LOOK_INTERVAL.total_seconds()
        for count, (_, rollout) in enumerate(self._history.earlier, 1):
            if rollout.is_watched or (rollout.closed_at or 0) >= began:
                return [other.pk for other, _ in self._history.earlier[:count]]
        return []

    def _compared(self, undoing: Collection[int] = ()) -> tuple[Assessment, LoadChart]:
        """Return the worst result among the endpoint's parts, such as its prefill and its decode replicas."""
        old = self._history.old(self._since_start, is_marked=is_marker_only(self._changes), undoing=undoing)
        new = self._history.new(self._since_start)
        if changes_prefix_cache(self._changes) or switches_prefix_cache(old, new, is_on=self._states_prefix_cache()):
            old, new = as_if_uncached(old), as_if_uncached(new)
        parts = {_part(replica) for replica in self._new_replicas() if replica.row.pk in new.replica_id}
        results = [self._compared_part(part, old, new, undoing) for part in sorted(parts) or [""]]
        return min(results, key=lambda result: _WORST_FIRST.index(result[0].verdict))

    def _compared_part(
        self, part: str, old: LoadSamples, new: LoadSamples, undoing: Collection[int]
    ) -> tuple[Assessment, LoadChart]:
        servers = self._endpoint.servers
        other_parts = {replica.row.pk for replica in servers if part and _part(replica) not in (part, "")}
        ids = self._rollout.new.keys() - other_parts
        gpu_types = {_gpu_type(replica) for replica in servers if replica.row.pk in ids}
        unlike = {replica.row.pk for replica in servers if _gpu_type(replica) not in (*gpu_types, None)}
        old_ids = {*old.replica_id.tolist(), *self._rollout.kv_tokens_before} - other_parts
        old_ids -= set() if None in gpu_types else unlike
        old, new = of_replicas(old, old_ids), of_replicas(new, ids)
        kv_capacity = self._kv_capacity(ids, old_ids, undoing)
        chart = LoadChart(before=load_points(old), after=load_points(new))
        return assess(old, new, self._served_for(ids), kv_capacity), chart

    def _served_for(self, ids: Collection[int]) -> timedelta:
        switches = [self._rollout.switches[pk] for pk in ids]
        served = [switch.served_at for switch in switches if switch.served_at]
        first = min(served or [switch.started_at for switch in switches], default=self._now.timestamp())
        return timedelta(seconds=self._now.timestamp() - first)

    def _kv_capacity(self, ids: Collection[int], old_ids: Collection[int], undoing: Collection[int]) -> Figure:
        """Compare each new replica with itself before, or else with each old replica."""
        if self._rollout.ended_at:  # the replicas now report the next deploy's capacity
            return self._deploy.assessment.figures.kv_capacity
        undone = (rollout.kv_tokens_before for other, rollout in self._history.earlier[::-1] if other.pk in undoing)
        before = next(undone, self._rollout.kv_tokens_before)
        pairs = [
            (tokens, known.tokens)
            for replica in self._new_replicas()
            if (pk := replica.row.pk) in ids and (known := replica.observation.kv_capacity) and _is_available(replica)
            for tokens in ([before[pk]] if pk in before else {before[old] for old in before if old in old_ids})
        ]
        is_reconfigured = any(change.after for change in self._changes)
        return kv_figure(pairs, MIN_KV_LOSS if is_reconfigured else _MIN_RESTART_KV_LOSS)

    def _new_replicas(self) -> list[ReplicaView]:
        return [replica for replica in self._endpoint.servers if replica.row.pk in self._rollout.new]

    def _states_prefix_cache(self) -> bool:
        """Return whether every new replica's metrics say that its prefix cache is on."""
        readings = (replica.observation.metrics for replica in self._new_replicas())
        return all(metrics and metrics.cache_settings.get("enable-prefix-caching") == "true" for metrics in readings)

    def _if_serving(self, assessment: Assessment) -> Assessment:
        """Hold back a verdict that would pass a gate, until the rollout has settled and its replicas serve."""
        if self._rollout.ended_at:
            return assessment.model_copy(update={"is_serving": self._deploy.assessment.is_serving})
        if failure := self._failure(assessment.figures):
            return failure
        quiet = timedelta(seconds=self._now.timestamp() - self._rollout.active_at(self._deploy))
        if assessment.verdict in PASSING and self._may_announce_rollout() and quiet < PLANNED_LOOK:
            return Assessment(reason="No loss so far, but a rollout may yet begin.", figures=assessment.figures)
        if assessment.verdict in PASSING and quiet < _SETTLED:
            return Assessment(reason="No loss so far, but the rollout may go on.", figures=assessment.figures)
        return assessment

    def _may_announce_rollout(self) -> bool:
        """Return whether the last change is a marker that does not closely follow a rollout."""
        last = self._changes[-1]
        rolled_out_at = max((switch.started_at for switch in self._rollout.switches.values()), default=0)
        is_apart = last.at.timestamp() - rolled_out_at > MARKER_DELAY.total_seconds()
        return is_marker_only(self._changes) or (last.kind == MARKER and is_apart)

    def _failure(self, figures: Figures) -> Assessment | None:
        """Return the assessment of a deploy whose endpoint, or one of whose changed replicas, does not serve."""
        endpoint, is_marker = self._endpoint, is_marker_only(self._changes)
        found = [
            self._not_serving(replica.name, replica.row, [replica], figures)
            for replica in endpoint.replicas
            if replica.row.pk in self._rollout.new
            and replica.row.state not in (*READY_STATES, State.DRAINING, State.UNKNOWN)
            and (replica.row.state_since >= self._deploy.started_at or not is_marker)
        ]
        if endpoint.row.state not in AVAILABLE_STATES:
            found.insert(0, self._not_serving(endpoint.row.name, endpoint.row, endpoint.servers, figures))
        return min(found, key=lambda assessment: _WORST_FIRST.index(assessment.verdict), default=None)

    def _not_serving(
        self, name: str, row: Endpoint | Replica, servers: Sequence[ReplicaView], figures: Figures
    ) -> Assessment:
        """Return `worse` soon after a failure that began with the deploy, and otherwise once loading is overdue."""
        began = self._deploy.started_at
        switches = [self._rollout.switches[view.row.pk] for view in servers if view.row.pk in self._rollout.switches]
        left_at = datetime.fromtimestamp(min((switch.left_at for switch in switches), default=0), UTC)
        healthy_at = max(filter(None, [left_at, *(server.observation.healthy_at for server in servers)]))
        since = max(min(row.outage_since or row.state_since, healthy_at), began)
        has_failed = row.state in _FAILED_STATES or row.state_cause == "generation-fails"
        is_lasting = has_failed and began <= row.state_since <= self._now - _FAILED_FOR
        is_overdue = row.state != State.UNKNOWN and self._now - since >= self._endpoint.timing.start_timeout
        return Assessment(
            verdict=Verdict.WORSE if is_lasting or is_overdue else Verdict.UNDECIDED,
            reason=f"{name} is {row.state}, and has not been seen to work for {describe_duration(self._now - since)}.",
            figures=figures,
            is_serving=False,
        )

    def _way_back(self) -> list[str]:
        # A deploy that was replaced before it was judged is part of what this one was compared for.
        changes = [*self._history.unjudged_changes(), *self._changes]
        first = {change.kind: change for change in reversed(changes) if change.after}
        steps = [
            way_back(change.kind, first[change.kind].before, change.after)
            for change in {change.kind: change for change in changes if change.after}.values()
            if first[change.kind].before != change.after
        ]
        if steps or is_restart_only(changes):
            return steps or ["Start it again as it was before the restart. gpulse saw no setting change"]
        return [f"Roll back the deploy: {change.summary}" for change in changes if change.kind == MARKER]


def _is_available(replica: ReplicaView) -> bool:
    return replica.row.state in AVAILABLE_STATES and replica.row.retired_at is None


def _part(replica: ReplicaView) -> str:
    return replica.part or replica.row.role


def _gpu_type(replica: ReplicaView) -> str | None:
    gpus = replica.gpus or (replica.node.known_gpus if replica.node else [])
    return gpus[0].name if len({gpu.name for gpu in gpus}) == 1 else None
