"""The rule: samples each node once a minute, stores the trends that matter, and gives each engine one verdict."""

from collections import defaultdict
from functools import partial
from math import inf

from endpoints.memory.gpu_occupancy import engine_subject
from endpoints.models import State
from fleet.models import Engine, Node
from gpulse.alerts.rule_kinds import MEMORY_GROWTH
from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules.base import NoFinding, RuleContext, RuleVerdict
from gpulse.alerts.rules.hardware.readings import report_of
from gpulse.alerts.rules.memory_growth.backlog import REQUEST_PREFIX, RESPONSES, GpuMemoryHistory, HistoryRequest
from gpulse.alerts.rules.memory_growth.finding import climb_finding
from gpulse.alerts.rules.memory_growth.node_watch import NodeWatch, SavedTrends
from gpulse.alerts.rules.memory_growth.readings import MemoryReading
from gpulse.alerts.rules.memory_growth.trend import SAMPLE_SECONDS


class _Watches:
    """What the rule keeps in memory between passes, by node id."""

    def __init__(self) -> None:
        self.by_node: dict[int, NodeWatch] = defaultdict(NodeWatch)
        self.sampled_minutes: dict[int, int] = {}


class MemoryGrowth:
    name = MEMORY_GROWTH
    waits_for_pending = False
    thresholds = {
        "full_within_minutes": Threshold(4320, "How soon a steady climb may use up what is left", most=20_160),
    }

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        watches, now = context.rule_state.cache(_Watches), int(context.now.timestamp())
        for node_id in watches.by_node.keys() - context.snapshot.nodes_by_id.keys():
            del watches.by_node[node_id], watches.sampled_minutes[node_id]
        climbing = []
        for node_id, node in context.snapshot.nodes_by_id.items():
            watch = watches.by_node[node_id]
            minute = (now + node_id) // SAMPLE_SECONDS  # the id spreads the nodes over the passes of a minute
            if (sampled := watches.sampled_minutes.get(node_id)) != minute:
                watches.sampled_minutes[node_id] = minute
                if sampled != minute - 1:  # another process may have been evaluating
                    watch.restore(context.rule_state.peek(self.name, f"node:{node_id}", SavedTrends))
                self._sample(node, watch, context)
            if watch.request:
                self._refill(node, watch, watch.request, context)
            if watch.state.trends:
                self._keep(node, watch, context)
            if watch.is_climbing:
                climbing.append(node_id)
        verdicts: dict[str, RuleVerdict] = {}
        for node in context.nodes_among(self, climbing):
            verdicts |= _verdicts(node, watches.by_node[node.id], context)
        return verdicts

    def _sample(self, node: Node, watch: NodeWatch, context: RuleContext) -> None:
        if (report := report_of(node, context)) and (report.engines or watch.state.trends):
            replicas = context.snapshot.replicas_by_engine()
            loading = [
                engine.launch_id
                for engine in context.snapshot.engines_on(node)
                if engine.details.listening is False
                or engine.details.kind == "ollama"  # it loads models on demand, and unloads others to make room
                or ((replica := replicas.get(engine.id)) and replica.row.state == State.STARTING)
            ]
            watch.sample(node, report, loading, partial(self._horizon_seconds, node, context))

    def _refill(self, node: Node, watch: NodeWatch, request: HistoryRequest, context: RuleContext) -> None:
        """Use the job's response if it has come. Until then, keep the request stored."""
        subject = f"{REQUEST_PREFIX}{node.id}"
        history = context.rule_state.peek(RESPONSES, subject, GpuMemoryHistory)
        if history.at == request.at:
            watch.refill(history, partial(self._horizon_seconds, node, context))
        else:
            stored = context.rule_state.recall(self.name, subject, HistoryRequest)
            stored.at, stored.gpu_uuids = request.at, request.gpu_uuids

    def _keep(self, node: Node, watch: NodeWatch, context: RuleContext) -> None:
        """Save the node's trends if they have changed notably. Otherwise ask for them, so that they are not deleted."""
        if watch.must_save:
            watch.save_to(context.rule_state.recall(self.name, f"node:{node.id}", SavedTrends))
        else:
            context.rule_state.peek(self.name, f"node:{node.id}", SavedTrends)

    def _horizon_seconds(self, node: Node, context: RuleContext, reading: MemoryReading) -> float:
        engine = _engine_among([reading.engine_id or ""], node, context)
        replica = context.snapshot.replicas_by_engine().get(engine.id) if engine else None
        endpoint = replica.endpoint.row.name if replica else None
        return 60 * (context.limit(self, "full_within_minutes", node=node.name, endpoint=endpoint) or 0)


def _verdicts(node: Node, watch: NodeWatch, context: RuleContext) -> dict[str, RuleVerdict]:
    """Return a verdict for each running engine, and one for the RAM that cannot be attributed to a single engine."""
    is_read, of_node = report_of(node, context) is not None, f"node:{node.id}"
    running = [engine for engine in context.snapshot.engines_on(node) if engine.ended_at is None]
    subjects = [of_node, *(engine_subject(node.id, engine.slot) for engine in running)]
    verdicts: dict[str, RuleVerdict] = dict.fromkeys(subjects, NoFinding.CLEAR if is_read else NoFinding.CANNOT_TELL)
    least_left: dict[str, float] = {}
    for key, trend in watch.state.trends.items():
        launches = watch.state.launches[key]
        if trend.climb is None or not {engine.launch_id for engine in running}.issuperset(launches):
            continue
        engine = _engine_among(launches, node, context)
        subject = engine_subject(node.id, engine.slot) if engine else of_node
        if not is_read or (reading := watch.readings.get(key)) is None:
            verdicts[subject] = verdicts[subject] if subject in least_left else NoFinding.CANNOT_TELL
        elif (left := trend.climb.seconds_left(reading.free_bytes)) < least_left.get(subject, inf):
            replica = context.snapshot.replicas_by_engine().get(engine.id) if engine else None
            least_left[subject] = left
            verdicts[subject] = climb_finding(node, engine, replica, reading, trend.climb, watch.state.at)
    return verdicts


def _engine_among(launch_ids: list[str], node: Node, context: RuleContext) -> Engine | None:
    """Return the engine with this launch id, or None if several are given."""
    return next((engine for engine in context.snapshot.engines_on(node) if [engine.launch_id] == launch_ids), None)
