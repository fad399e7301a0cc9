"""Turns the rules' verdicts into opened, sharpened and resolved incidents. The caller holds one transaction."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from itertools import chain

from alerts.causation import took_down
from alerts.models import Incident, Severity, Suspicion
from alerts.rules.base import Facts, Finding, NoFinding, PartlyClear, Rule, Verdict, clock, pending_of
from alerts.rules.gpu_lost import GpuLost
from alerts.rules.hardware import HARDWARE_RULES
from endpoints.models import Change

_CHANGES_WITHIN = timedelta(days=7)
_MOST_CHANGES = 5
_FLAP_WINDOW, _FLAPS = timedelta(minutes=30), 2
_MOST_NAMED = 12
_HELD_IN_A_PAUSE = {GpuLost.name, *(rule.name for rule in HARDWARE_RULES)}


class Incidents:
    """The open incidents, and those that one pass of the rules has resolved."""

    def __init__(self, facts: Facts, covers: Callable[[str], bool]) -> None:
        """`covers` says of a subject whether the rules have looked at it. The rest stay as they are."""
        self._facts, self._now, self._covers = facts, facts.now, covers
        self._ripe_at: dict[str, datetime] = {}
        self._open: dict[str, dict[str, Incident]] = defaultdict(dict)
        self._suspected: dict[str, dict[str, Suspicion]] = defaultdict(dict)
        self._paused = {node.name for node in facts.picture.nodes if node.paused_until}
        self.resolved: list[Incident] = []
        for incident in Incident.objects.filter(resolved_at=None).defer("charts"):
            self._open[incident.rule][incident.subject] = incident
        for suspicion in Suspicion.objects.all():
            self._suspected[suspicion.rule][suspicion.subject] = suspicion

    @property
    def open(self) -> list[Incident]:
        """Oldest first."""
        return sorted((one for of_rule in self._open.values() for one in of_rule.values()), key=lambda one: one.pk)

    @property
    def troubles(self) -> dict[str, datetime | None]:
        """Each subject that has an incident or is suspected, with the time when a suspicion will have lasted enough."""
        subjects = chain(*self._open.values(), *self._suspected.values())
        return dict.fromkeys(subjects) | self._ripe_at

    def reconcile(self, rule: Rule, verdicts: Mapping[str, Verdict]) -> None:
        incidents, suspected = self._open[rule.name], self._suspected[rule.name]
        paused = self._paused if rule.name in _HELD_IN_A_PAUSE else ()
        findings = {
            subject: verdict
            for subject, verdict in verdicts.items()
            if type(verdict) is Finding and verdict.node not in paused and self._covers(subject)
        }
        turned_off = {subject for subject, finding in findings.items() if not self._is_enabled(rule, finding)}
        for subject, incident in [pair for pair in incidents.items() if self._covers(pair[0])]:
            match NoFinding.CANNOT_TELL if incident.node in paused else verdicts.get(subject):
                case None:
                    self._resolve(incident, "Its subject was removed, or is no longer watched.")
                case _ if subject in turned_off or self._facts.tuning(rule.name, incident.labels).enabled is False:
                    self._resolve(incident, "Its rule was turned off.")
                case NoFinding.CLEAR:
                    self._clear(incident)
                case PartlyClear() as verdict if verdict.clears(incident.cause, incident.figures):
                    self._resolve(incident, "What it rested on has changed.")
                case Finding() as finding:
                    self._update(incident, finding)

        for subject, finding in findings.items():
            if subject in incidents or subject in turned_off:
                continue
            since = suspected[subject].since if subject in suspected else self._now
            if self._now >= (ripe_at := since + self._pending(rule, finding)):
                incidents[subject] = self._begin(rule, subject, finding, since)
                continue
            self._ripe_at[subject] = min(ripe_at, self._ripe_at.get(subject, ripe_at))
            if suspected.pop(subject, None) is None:
                Suspicion.objects.create(rule=rule.name, subject=subject, since=self._now)
        if over := [suspected.pop(subject).pk for subject in list(suspected) if self._covers(subject)]:
            Suspicion.objects.filter(pk__in=over).delete()

    def _is_enabled(self, rule: Rule, finding: Finding) -> bool:
        return self._facts.tuning(rule.name, self._labels(finding)).enabled is not False

    def _labels(self, finding: Finding) -> dict[str, str]:
        return self._facts.labels_of(finding.node, finding.endpoint)

    def _pending(self, rule: Rule, finding: Finding) -> timedelta:
        tuned = self._facts.tuning(rule.name, self._labels(finding)).pending
        return pending_of(rule, self._facts.settings) if tuned is None else tuned

    def _begin(self, rule: Rule, subject: str, finding: Finding, since: datetime) -> Incident:
        earlier = Incident.objects.filter(rule=rule.name, subject=subject, resolved_at__gte=self._now - _FLAP_WINDOW)
        incident = Incident(rule=rule.name, subject=subject, began_at=finding.happened_at or since, opened_at=self._now)
        incident.is_flapping, incident.changes = earlier.count() >= _FLAPS, _changes_before(finding, self._now)
        self._update(incident, finding)
        incident.record("opened", incident.summary, self._now, details=incident.evidence)
        if incident.is_flapping:
            incident.record("flapping", "It keeps coming back, so it will resolve only once it stays clear.", self._now)
        return incident

    def _update(self, incident: Incident, finding: Finding) -> None:
        labels = self._labels(finding)
        if severity := self._facts.tuning(incident.rule, labels).severity:
            finding = replace(finding, severity=Severity(severity))
        # What an incident took down is settled when it is sent. Anything later has a page of its own.
        lost = incident.took_down if incident.told else took_down(incident.rule, finding, self._facts)
        fields = asdict(finding) | {
            "summary": finding.summary + _casualties(lost),
            "log_lines": list(finding.log_lines),
            "evidence": [*finding.evidence, *incident.changes],
            "labels": labels,
            "took_down": lost,
            "clear_since": None,
        }
        del fields["since"]
        changed = {name for name, value in fields.items() if getattr(incident, name) != value}
        is_news = incident.pk and changed & {"cause", "severity"}
        is_worse = incident.pk and Severity(finding.severity).rank > Severity(incident.severity).rank
        for name in changed:
            setattr(incident, name, fields[name])
        if changed:
            # Only these fields, so that an acknowledgement made meanwhile is not written over.
            incident.save(update_fields=changed if incident.pk else None)
        if is_news:
            text = f"It is now {incident.severity}, with the cause {incident.cause}: {incident.summary}"
            incident.record("changed", text, self._now, details=incident.evidence)
        if is_worse and incident.acknowledged_at:
            incident.acknowledged_at, incident.acknowledged_by = None, ""
            incident.save(update_fields=["acknowledged_at", "acknowledged_by"])

    def _clear(self, incident: Incident) -> None:
        if not incident.is_flapping:
            self._resolve(incident, "It cleared.")
        elif incident.clear_since is None:
            incident.clear_since = self._now
            incident.save(update_fields=["clear_since"])
        elif self._now - incident.clear_since >= self._facts.settings.stable_after:
            self._resolve(incident, "It cleared, and stayed clear.")

    def _resolve(self, incident: Incident, resolution: str) -> None:
        incident.resolved_at, incident.resolution = self._now, resolution
        incident.save(update_fields=["resolved_at", "resolution"])
        incident.record("resolved", resolution, self._now)
        del self._open[incident.rule][incident.subject]
        self.resolved.append(incident)


def _casualties(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f". It affects {', '.join(names[:_MOST_NAMED])}{more}" if names else ""


def _changes_before(finding: Finding, now: datetime) -> list[str]:
    """An incident about exits lists those itself."""
    if finding.endpoint is None:
        return []
    changes = Change.objects.filter(endpoint__name=finding.endpoint, at__gte=now - _CHANGES_WITHIN)
    listed = list(changes.exclude(kind="restart")[:_MOST_CHANGES])
    listed += [] if "restarts" in finding.figures else changes.filter(kind="restart")[:1]
    return [f"Before this, at {clock(one.at)}: {one.summary}." for one in sorted(listed, key=lambda one: one.at)]
