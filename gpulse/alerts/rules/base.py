"""The interface of an alert rule: it reads a `RuleContext`, and returns a verdict for each of its subjects.

A rule makes no queries. It may keep state between passes in `context.rule_state`. A finding that sets `slowdown` is
explained from history afterwards, by `gpulse.alerts.evaluation.slowdowns`.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, cast

from endpoints.load_tests import has_recent_load_test
from endpoints.models import DiscoveryRule
from endpoints.snapshot import EndpointView, FleetSnapshot
from endpoints.state.endpoint import EndpointStatuses
from fleet.cached_rows import node_id_of_gpu
from fleet.models import Event, Node
from gpulse.alerts.evaluation.rule_state import RuleStateStore
from gpulse.alerts.models import Severity
from gpulse.alerts.rule_overrides import NO_OVERRIDES, RuleOptions, Threshold
from gpulse.alerts.settings import AlertSettings
from gpulse.core.models import Heartbeat

Derived = TypeVar("Derived")
EVALUATION_INTERVAL = timedelta(seconds=10)  # the longest time between two runs of a rule


class OpenIncident(NamedTuple):
    """What an open incident is about."""

    rule: str
    subject: str
    endpoint_pk: int | None
    node_pk: int | None
    gpu: str | None


@dataclass(frozen=True)
class RuleContext:
    snapshot: FleetSnapshot
    settings: AlertSettings
    exits: Sequence[Event] = ()  # recent engine exits, oldest first
    events: Sequence[Event] = ()  # all other events of the last `stable_after`, oldest first
    rule_state: RuleStateStore = field(default_factory=RuleStateStore)
    heartbeats: Mapping[str, Heartbeat] = field(default_factory=dict)
    open_incidents: Sequence[OpenIncident] = ()
    # When each subject's recent crash loop ended; None while it goes on.
    loops_ended: Mapping[str, datetime | None] = field(default_factory=dict)
    discovery_rules: Sequence[DiscoveryRule] = ()
    apply_error: str = ""  # of a fleet file that the server started without
    statuses: Mapping[int, EndpointStatuses] = field(default_factory=dict)  # by endpoint id
    failed_rules: "Sequence[Rule] | None" = None  # those whose last run failed; None in a process's first pass
    _shared: dict[object, Any] = field(default_factory=dict)

    def shared(self, derive: "Callable[[RuleContext], Derived]") -> Derived:
        """Return `derive(self)`, which is computed once in a pass however many rules ask for it."""
        if derive not in self._shared:
            self._shared[derive] = derive(self)
        return cast(Derived, self._shared[derive])

    def statuses_of(self, endpoint: EndpointView) -> EndpointStatuses:
        return self.statuses[endpoint.row.id]

    def incidents_of(self, rule: "Rule") -> list[OpenIncident]:
        return [incident for incident in self.open_incidents if incident.rule == rule.name]

    def nodes_to_check(self, rule: "Rule", may_be_faulty: Callable[[Node], object]) -> list[Node]:
        """Return the nodes that pass a cheap first test, and those that have an open incident of this rule.

        The other nodes need no verdict, so a rule that uses this costs little on a healthy fleet.
        """
        return self.nodes_among(rule, [node.id for node in self.snapshot.nodes if may_be_faulty(node)])

    def nodes_among(self, rule: "Rule", node_ids: Iterable[int]) -> list[Node]:
        """Return the nodes with these ids, and those that have an open incident of this rule."""
        incidents = self.incidents_of(rule)
        # A GPU may have been moved to another node since its incident opened.
        of_gpus = [node_id_of_gpu(incident.gpu) for incident in incidents if incident.gpu]
        return self.snapshot.nodes_with_ids({*node_ids, *of_gpus, *(incident.node_pk for incident in incidents)})

    def endpoints_to_check(self, rule: "Rule", may_be_faulty: Callable[[EndpointView], object]) -> list[EndpointView]:
        """Return the endpoints that pass a cheap first test, and those that have an open incident of this rule."""
        ids = {incident.endpoint_pk for incident in self.incidents_of(rule)}
        return [view for view in self.snapshot.endpoints if view.row.id in ids or may_be_faulty(view)]

    def is_impaired(self, endpoint: EndpointView) -> bool:
        return endpoint.row.id in self._impaired

    @cached_property
    def _impaired(self) -> set[int]:
        return {pk for pk, found in self.statuses.items() if not found.is_unchanged and found.is_impaired}

    def is_load_tested(self, endpoint: EndpointView) -> bool:
        return has_recent_load_test(endpoint, self.now)

    @property
    def now(self) -> datetime:
        return self.snapshot.now

    @cached_property
    def nodes(self) -> Mapping[str, Node]:
        return self.snapshot.nodes_by_name

    @cached_property
    def endpoints(self) -> Mapping[str, EndpointView]:
        return {endpoint.row.name: endpoint for endpoint in self.snapshot.endpoints}

    @cached_property
    def endpoint_names(self) -> Mapping[int, str]:
        return {endpoint.row.pk: name for name, endpoint in self.endpoints.items()}

    def labels_of(self, node_name: str | None = None, endpoint_name: str | None = None) -> dict[str, str]:
        """Return the labels of a node and an endpoint, with their names as the labels `node` and `endpoint`."""
        node, endpoint = self.nodes.get(node_name or ""), self.endpoints.get(endpoint_name or "")
        names = {"node": node_name, "endpoint": endpoint_name}
        return {
            **(node.labels if node else {}),
            **(endpoint.row.spec.labels if endpoint else {}),
            **{label: name for label, name in names.items() if name},
        }

    def labels_for(self, finding: "AlertFinding") -> dict[str, str]:
        return {**finding.labels, **self.labels_of(finding.node, finding.endpoint)}

    def pending_for(self, rule: "Rule", finding: "AlertFinding") -> timedelta:
        """Return how long this finding must last before it opens an incident."""
        tuned = self.rule_options(rule.name, self.labels_for(finding)).pending
        own = pending_of(rule, self.settings) if finding.pending is None else finding.pending
        return own if tuned is None else tuned

    def rule_options(self, rule_name: str, labels: Mapping[str, str]) -> RuleOptions:
        return self.settings.rules.get(rule_name, NO_OVERRIDES).for_labels(labels)

    def limit(self, rule: "Rule", name: str, *, node: str | None = None, endpoint: str | None = None) -> float | None:
        """Return one of the rule's thresholds, with any override that applies to that node or endpoint."""
        tuned = (
            self.rule_options(rule.name, self.labels_of(node, endpoint)).thresholds
            if rule.name in self.settings.rules
            else {}
        )
        return tuned.get(name, thresholds_of(rule)[name].default)


@dataclass(frozen=True)
class ExitRecord:
    """One exit of an engine, as an incident's timeline keeps it."""

    at: datetime
    summary: str
    details: Sequence[str]
    log_lines: Sequence[str]


@dataclass(frozen=True)
class Slowdown:
    """Marks a finding about a slow endpoint. Evaluation replaces its fix with the explanation of the slowdown."""

    latency: Literal["ttft", "itl"] | None = None  # the latency that the finding is about, if it is about one


@dataclass(frozen=True)
class AlertFinding:
    cause: str
    severity: Severity
    summary: str
    evidence: list[str]
    fix: str
    snippet: str = ""
    figures: Mapping[str, float | str | None] = field(default_factory=dict)
    log_lines: Sequence[str] = ()
    endpoint: str | None = None
    node: str | None = None
    gpu: str | None = None
    happened_at: datetime | None = None  # the time of the latest event; None for a finding about a state
    since: datetime | None = None  # when the latest impact began, if that is known to be before its detection
    until: datetime | None = None  # when that impact ended, for an event that is still being watched
    replica: str | None = None  # the replica's key, if the finding is about a single replica
    exits: Sequence[ExitRecord] = ()  # each gets an entry in the incident's timeline
    labels: Mapping[str, str] = field(default_factory=dict)  # added to the labels of its node and its endpoint
    took_down: Sequence[str] = ()  # the endpoints that it made fail, if the rule works that out itself
    must_resend: bool = False  # send the incident again, even with the same cause and severity
    pending: timedelta | None = None  # replaces the rule's own pending time, but not a user's override
    slowdown: Slowdown | None = None


@dataclass(frozen=True)
class Recovered:
    """A verdict like CLEAR, from a rule that also knows when the impact ended."""

    at: datetime
    is_stable: bool = True  # if False, the incident stays open in case the problem recurs


class NoFinding(Enum):
    CLEAR = "clear"  # there is evidence that all is well, which resolves an open incident
    CANNOT_TELL = "cannot tell"  # neither opens nor resolves an incident


@dataclass(frozen=True)
class PartlyClear:
    """A verdict of "cannot tell" that still closes some incidents.

    It closes an incident whose cause is in `ruled_out`, or whose figures differ from `figures`. A pending alert
    that is younger than `keeps_pending_for` goes on waiting, where any other verdict but a finding ends it.
    """

    ruled_out: Collection[str]
    figures: Mapping[str, float | None]
    keeps_pending_for: timedelta = timedelta(0)

    def clears(self, cause: str, figures: Mapping[str, object]) -> bool:
        return cause in self.ruled_out or any(figures.get(name) != value for name, value in self.figures.items())


RuleVerdict = AlertFinding | NoFinding | PartlyClear | Recovered


class Rule(Protocol):
    """An alert rule.

    It may also have `thresholds`, a mapping of names to Threshold, and its own `pending` time. It runs every
    `EVALUATION_INTERVAL`, or every second if it sets `is_urgent`, as the rules about outages and their causes do.
    """

    name: str
    # False for a rule that does its own waiting, or that reports an event which has already happened.
    waits_for_pending: bool

    def evaluate(self, context: RuleContext) -> Mapping[str, RuleVerdict]:
        """Return a verdict for each subject.

        A subject is any string that stays the same for the thing it names, such as `node:ID`, `gpu:UUID`,
        `engine:NODE_ID:SLOT`, `endpoint:ID` or `replica:ID`. A subject that is left out is taken to be gone, and its
        incident is closed. So a healthy subject may be left out only if it has no open incident.
        """
        ...


def recovered(at: datetime | None) -> RuleVerdict:
    return Recovered(at) if at else NoFinding.CANNOT_TELL


def is_urgent(rule: Rule) -> bool:
    return getattr(rule, "is_urgent", False)


def thresholds_of(rule: Rule) -> Mapping[str, Threshold]:
    return getattr(rule, "thresholds", {})


def pending_of(rule: Rule, settings: AlertSettings) -> timedelta:
    """Return how long a finding of this rule must last before it opens an incident, unless a user overrides that."""
    return getattr(rule, "pending", settings.pending if rule.waits_for_pending else timedelta(0))


def utc_text(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"
