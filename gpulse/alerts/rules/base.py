"""The interface of an alert rule: it reads a `RuleContext`, and returns a verdict for each of its subjects.

A rule makes no queries. It may keep state between passes in `context.rule_state`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum
from functools import cached_property
from typing import Protocol

from endpoints.load_tests import has_recent_load_test
from endpoints.snapshot import EndpointView, FleetSnapshot
from endpoints.state.endpoint import EndpointStatuses, statuses_of
from fleet.models import Event, Node
from gpulse.alerts.evaluation.rule_state import RuleStateStore
from gpulse.alerts.models import Severity
from gpulse.alerts.rule_overrides import NO_OVERRIDES, RuleOptions, Threshold
from gpulse.alerts.settings import AlertSettings
from gpulse.core.models import Heartbeat


@dataclass(frozen=True)
class RuleContext:
    snapshot: FleetSnapshot  # the nodes and endpoints that this pass evaluates
    settings: AlertSettings
    exits: Sequence[Event] = ()  # recent engine exits, oldest first
    events: Sequence[Event] = ()  # all other events of the last `stable_after`, oldest first
    rule_state: RuleStateStore = field(default_factory=RuleStateStore)
    heartbeats: Mapping[str, Heartbeat] = field(default_factory=dict)
    # When each subject's recent crash loop ended; None while it goes on.
    loops_ended: Mapping[str, datetime | None] = field(default_factory=dict)
    _statuses: dict[int, EndpointStatuses] = field(default_factory=dict)

    def statuses_of(self, endpoint: EndpointView) -> EndpointStatuses:
        if endpoint.row.pk not in self._statuses:
            self._statuses[endpoint.row.pk] = statuses_of(endpoint, self.now)
        return self._statuses[endpoint.row.pk]

    def is_load_tested(self, endpoint: EndpointView) -> bool:
        return has_recent_load_test(endpoint, self.now)

    @property
    def now(self) -> datetime:
        return self.snapshot.now

    @cached_property
    def nodes(self) -> Mapping[str, Node]:
        return {node.name: node for node in self.snapshot.full.nodes}

    @cached_property
    def endpoints(self) -> Mapping[str, EndpointView]:
        return {endpoint.row.name: endpoint for endpoint in self.snapshot.full.endpoints}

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

    It closes an incident whose cause is in `ruled_out`, or whose figures differ from `figures`.
    """

    ruled_out: Collection[str]
    figures: Mapping[str, float | None]

    def clears(self, cause: str, figures: Mapping[str, object]) -> bool:
        return cause in self.ruled_out or any(figures.get(name) != value for name, value in self.figures.items())


RuleVerdict = AlertFinding | NoFinding | PartlyClear | Recovered


class Rule(Protocol):
    """An alert rule. It may also have `thresholds`, a mapping of names to Threshold, and its own `pending` time."""

    name: str
    # False for a rule that does its own waiting, or that reports an event which has already happened.
    waits_for_pending: bool

    def evaluate(self, context: RuleContext) -> Mapping[str, RuleVerdict]:
        """Return a verdict for each subject in the context.

        A subject that is left out is taken to be gone, and its incident is closed. `gpulse.alerts.evaluation.scope`
        says how subjects are named.
        """
        ...


def recovered(at: datetime | None) -> RuleVerdict:
    return Recovered(at) if at else NoFinding.CANNOT_TELL


def thresholds_of(rule: Rule) -> Mapping[str, Threshold]:
    return getattr(rule, "thresholds", {})


def pending_of(rule: Rule, settings: AlertSettings) -> timedelta:
    """Return how long a finding of this rule must last before it opens an incident, unless a user overrides that."""
    return getattr(rule, "pending", settings.pending if rule.waits_for_pending else timedelta(0))


def utc_text(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"
