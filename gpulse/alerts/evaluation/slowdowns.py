"""Puts the explanation of a slowdown into the findings that report it, since rules make no queries themselves.

Explaining reads history, so it happens outside the transaction that stores incidents, and each pass spends only a
limited time on it. A finding that has no explanation yet keeps its rule's own fix, and is never delayed.
"""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from endpoints.latency.explain.detection import Latency
from endpoints.latency.explain.load import explain_slowdown
from gpulse.alerts.models import Incident, PendingAlert
from gpulse.alerts.rules.base import EVALUATION_INTERVAL, AlertFinding, Rule, RuleContext, RuleVerdict
from gpulse.alerts.wording import describe_cause
from gpulse.protocol.explanation import Explanation

logger = logging.getLogger(__name__)
Verdicts = list[tuple[Rule, Mapping[str, RuleVerdict]]]

_REFRESH_INTERVAL = timedelta(minutes=1)
_REFRESH_PACE = timedelta(seconds=2)  # with many slow endpoints, one explanation is refreshed in this time
_BUDGET_SECONDS = 0.2  # of a pass
_ALWAYS_EXPLAINED = 3  # in a pass, however long they take
_MAX_CAUSES = 3


class _Topic(NamedTuple):
    """What an explanation is about. Findings of several rules may share it."""

    endpoint: str
    latency: Latency | None


@dataclass(frozen=True)
class _Need:
    topic: _Topic
    noticed_at: datetime
    is_due: bool  # its incident is open, or is about to open


class SlowdownExplainer:
    """Keeps the explanations between passes. They are only a cache, which a new process rebuilds."""

    def __init__(self) -> None:
        self._needs: dict[str, list[_Need]] = {}  # by rule, as of its last run
        self._explanations: dict[_Topic, Explanation] = {}
        self._tried_at: dict[_Topic, datetime] = {}

    def explained(self, verdicts: Verdicts, context: RuleContext) -> Verdicts:
        """Return the verdicts with the explanations that are ready. This never raises."""
        try:
            self._needs |= _needs_of(verdicts, context)
            self._catch_up(context)
            return [(rule, self._with_explanations(rule, found)) for rule, found in verdicts]
        except Exception:
            logger.exception("Slowdowns could not be explained; their incidents go on without an explanation")
            return verdicts

    def _catch_up(self, context: RuleContext) -> None:
        needs = [need for of_rule in self._needs.values() for need in of_rule]
        noticed_at = {need.topic: need.noticed_at for need in sorted(needs, key=lambda need: need.noticed_at)[::-1]}
        self._explanations = {topic: found for topic, found in self._explanations.items() if topic in noticed_at}
        self._tried_at = {topic: at for topic, at in self._tried_at.items() if topic in noticed_at}
        deadline = time.monotonic() + _BUDGET_SECONDS
        for count, topic in enumerate(self._outdated(needs, context.now)):
            if count >= _ALWAYS_EXPLAINED and time.monotonic() > deadline:
                break
            self._tried_at[topic] = context.now
            if endpoint := context.endpoints.get(topic.endpoint):
                try:
                    explanation = explain_slowdown(endpoint, noticed_at[topic], context.now, topic.latency)
                except Exception:
                    logger.exception("The slowdown of %s could not be explained", topic.endpoint)
                    continue
                if explanation.causes:
                    self._explanations[topic] = explanation

    def _outdated(self, needs: Sequence[_Need], now: datetime) -> list[_Topic]:
        """Return the topics to explain, the most urgent first.

        Pending alerts are explained early only if there are too many to explain in the pass that opens their incidents.
        """
        topics, due = {need.topic for need in needs}, {need.topic for need in needs if need.is_due}
        new = (topics if len(topics - due) > _ALWAYS_EXPLAINED else due) - self._tried_at.keys()
        interval = max(_REFRESH_INTERVAL, len(due) * _REFRESH_PACE)
        old = [topic for topic in due - new if abs(now - self._tried_at[topic]) >= interval]
        return [*sorted(new, key=lambda topic: topic not in due), *sorted(old, key=self._tried_at.__getitem__)]

    def _with_explanations(self, rule: Rule, verdicts: Mapping[str, RuleVerdict]) -> Mapping[str, RuleVerdict]:
        if not self._needs[rule.name]:
            return verdicts
        return {
            **verdicts,
            **{
                subject: _with_explanation(finding, self._explanations[topic])
                for subject, finding, topic in _slowdowns(verdicts)
                if topic in self._explanations
            },
        }


def _slowdowns(verdicts: Mapping[str, RuleVerdict]) -> Iterator[tuple[str, AlertFinding, _Topic]]:
    for subject, verdict in verdicts.items():
        if type(verdict) is AlertFinding and verdict.slowdown and verdict.endpoint:
            yield subject, verdict, _Topic(verdict.endpoint, verdict.slowdown.latency)


def _needs_of(verdicts: Verdicts, context: RuleContext) -> dict[str, list[_Need]]:
    needs: dict[str, list[_Need]] = {rule.name: [] for rule, _ in verdicts}
    for rule, found in verdicts:
        if not (slowdowns := list(_slowdowns(found))):
            continue
        incidents = Incident.objects.filter(rule=rule.name, resolved_at=None).order_by()
        began = {
            subject: resumed or at
            for subject, at, resumed in incidents.values_list("subject", "began_at", "resumed_at")
        }
        pending = dict(PendingAlert.objects.filter(rule=rule.name).values_list("subject", "since"))
        for subject, finding, topic in slowdowns:
            if context.rule_options(rule.name, context.labels_for(finding)).enabled is False:
                continue
            since = pending.get(subject, context.now)
            is_due = subject in began or context.now + EVALUATION_INTERVAL >= since + context.pending_for(rule, finding)
            needs[rule.name].append(_Need(topic, began.get(subject) or min(finding.since or since, since), is_due))
    return needs


def _with_explanation(finding: AlertFinding, explanation: Explanation) -> AlertFinding:
    """Return the finding with another fix and more evidence. Its cause stays, so that nothing is sent again."""
    first, *others = explanation.causes[:_MAX_CAUSES]
    lines = dict.fromkeys(
        [
            *first.evidence,
            *(f"Also about {cause.share_percent:.0f}%: {cause.summary} {cause.fix}" for cause in others),
        ]
    )
    evidence = [*finding.evidence, f"The largest cause of its slowness: {describe_cause(first.cause)}.", *lines]
    fix = f"{first.fix} {explanation.summary} {first.summary}"
    return replace(finding, fix=fix, evidence=evidence)
