"""Turns the rules' verdicts into opened, updated and resolved incidents. The caller holds one transaction."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from endpoints.models import Change
from gpulse.alerts.incidents import record, resolutions
from gpulse.alerts.incidents.impact import replicas_of, took_down, verdict_after_replacement
from gpulse.alerts.incidents.platform_relapses import continues_known_loop, latest_onset
from gpulse.alerts.incidents.resolutions import Resolution
from gpulse.alerts.inhibition import lineage
from gpulse.alerts.models import Incident, PendingAlert, Severity
from gpulse.alerts.name_lists import join_names
from gpulse.alerts.rule_kinds import (
    ENDPOINT_DOWN,
    EXIT_RULES,
    HARDWARE_FAULT_RULES,
    LOAD_RULES,
    MAX_FAILED_REPLICAS,
    NODE_SILENT,
    OUTAGE_RULES,
    REGRESSION,
    REPLICA_DOWN,
    SLO_BURN,
    STUCK_QUEUE,
)
from gpulse.alerts.rules.base import (
    EVALUATION_INTERVAL,
    AlertFinding,
    NoFinding,
    PartlyClear,
    Recovered,
    Rule,
    RuleContext,
    RuleVerdict,
    is_urgent,
    utc_text,
)
from gpulse.alerts.rules.gpu_lost import GpuLost
from gpulse.alerts.rules.hardware import HARDWARE_RULES
from gpulse.alerts.wording import cause_in_sentence

_CHANGES_WITHIN = timedelta(days=7)
_MAX_CHANGES = 5
_FLAP_WINDOW = timedelta(minutes=30)
_FLAPS = 2
_RULES_HELD_IN_A_PAUSE = {GpuLost.name, *(rule.name for rule in HARDWARE_RULES)}
# An open incident whose impact had ended is sent again once a new impact has lasted this long.
RELAPSE = timedelta(seconds=90)
_STALL_TOLERANCE = timedelta(seconds=10)  # health checks show a stall's length only this closely


class IncidentReconciler:
    """Applies one pass's verdicts to the open incidents and pending alerts, and lists the incidents it resolves."""

    def __init__(self, context: RuleContext) -> None:
        self._context, self._now = context, context.now
        self._open: dict[str, dict[str, Incident]] = defaultdict(dict)
        self._by_endpoint: dict[str | None, list[Incident]] = defaultdict(list)
        self._pending_alerts: dict[str, dict[str, PendingAlert]] = defaultdict(dict)
        self.resolved: list[Incident] = []
        # Sorted here, since SQLite might read every past incident to return these in order.
        stored = Incident.objects.filter(resolved_at=None).defer("charts").order_by()
        for incident in sorted(stored, key=lambda incident: (incident.opened_at, incident.pk), reverse=True):
            if name := context.endpoint_names.get(incident.endpoint_pk or 0):
                incident.change(endpoint=name)
            self._add(incident)
        for pending_alert in PendingAlert.objects.all():
            self._pending_alerts[pending_alert.rule][pending_alert.subject] = pending_alert

    def _add(self, incident: Incident) -> None:
        self._open[incident.rule][incident.subject] = incident
        self._by_endpoint[incident.endpoint].append(incident)

    @property
    def open(self) -> list[Incident]:
        """Return the open incidents, oldest first."""
        return sorted(
            (incident for of_rule in self._open.values() for incident in of_rule.values()),
            key=lambda incident: incident.pk,
        )

    @property
    def pending_by_rule(self) -> Counter[str]:
        """Return the number of pending alerts of each rule."""
        return Counter({rule: len(subjects) for rule, subjects in self._pending_alerts.items()})

    def find(self, rule: Rule, subject: str) -> Incident | None:
        return self._open[rule.name].get(subject)

    def reconcile(self, rule: Rule, verdicts: Mapping[str, RuleVerdict]) -> datetime | None:
        """Apply the rule's verdicts, and return when the first of its pending alerts may fire, if it has any."""
        incidents, pending_alerts = self._open[rule.name], self._pending_alerts[rule.name]
        findings = {
            subject: verdict
            for subject, verdict in verdicts.items()
            if type(verdict) is AlertFinding and not self._is_paused(rule, verdict.node)
        }
        turned_off = {subject for subject, finding in findings.items() if not self._is_enabled(rule, finding)}
        for subject, incident in list(incidents.items()):
            verdict = NoFinding.CANNOT_TELL if self._is_paused(rule, incident.node) else verdicts.get(subject)
            verdict = verdict_after_replacement(incident, self._context) or verdict
            if verdict is None:
                self.resolve(incident, resolutions.subject_removed(incident, self._context))
            elif subject in turned_off or self._context.rule_options(rule.name, incident.labels).enabled is False:
                self.resolve(incident, resolutions.rule_disabled(incident))
            else:
                self._apply(verdict, incident)

        still_pending: dict[str, datetime] = {}
        for subject, finding in findings.items():
            if subject in incidents or subject in turned_off:
                continue
            since = pending_alerts[subject].since if subject in pending_alerts else self._first_seen(rule, finding)
            if self._now >= (fires_at := since + self._context.pending_for(rule, finding)):
                self._add(self._begin(rule, subject, finding, since))
                continue
            still_pending[subject] = fires_at
            if subject not in pending_alerts:
                pending_alerts[subject] = PendingAlert.objects.create(rule=rule.name, subject=subject, since=since)
        kept = {
            subject
            for subject, alert in pending_alerts.items()
            if isinstance(verdict := verdicts.get(subject), PartlyClear)
            and timedelta(0) <= self._now - alert.since < verdict.keeps_pending_for
        }
        if over := pending_alerts.keys() - still_pending.keys() - kept:
            PendingAlert.objects.filter(pk__in=[pending_alerts.pop(subject).pk for subject in over]).delete()
        return min(still_pending.values(), default=None)

    def _is_paused(self, rule: Rule, node_name: str | None) -> bool:
        node = self._context.nodes.get(node_name or "") if rule.name in _RULES_HELD_IN_A_PAUSE else None
        return node is not None and node.paused_until is not None

    def _first_seen(self, rule: Rule, finding: AlertFinding) -> datetime:
        """Return the time from which a new finding is pending.

        If its evidence had to wait for a full pass, that wait counts, so that the incident opens no later for it.
        """
        if is_urgent(rule) or (read_at := self._last_read_at(finding)) is None:
            return self._now
        return min(max(read_at, self._now - EVALUATION_INTERVAL), self._now)

    def _last_read_at(self, finding: AlertFinding) -> datetime | None:
        """Return when the finding's node last reported, or else when its endpoint was last checked or polled."""
        if node := self._context.nodes.get(finding.node or ""):
            return node.last_seen
        if endpoint := self._context.endpoints.get(finding.endpoint or ""):
            checks = [server.observation.checked_at for server in endpoint.servers]
            return max(filter(None, [*checks, endpoint.row.platform.read_at]), default=None)
        return None

    def _apply(self, verdict: RuleVerdict, incident: Incident) -> None:
        match verdict:
            case AlertFinding():
                self._update(incident, verdict)
            case Recovered(at, is_stable):
                record.end_impact(incident, min(at, self._now))
                if is_stable:
                    self._clear(incident)
            case NoFinding.CLEAR:
                # Record no end of impact for an event, such as an Xid: that it has not recurred gives no recovery time.
                if incident.happened_at is None:
                    record.end_impact(incident, self._now)
                self._clear(incident)
            case PartlyClear() if incident.cause in verdict.ruled_out:
                self._apply(NoFinding.CLEAR, incident)
            case PartlyClear() if verdict.clears(incident.cause, incident.figures):
                self.resolve(incident, resolutions.settings_changed(incident))
        if self._has_relapsed(incident):
            onset = latest_onset(incident, self._context)
            what = "It has been happening again" if onset == incident.onset else "The whole endpoint has been out"
            self._resend(incident, f"{what} since {utc_text(onset)}.")

    def _is_enabled(self, rule: Rule, finding: AlertFinding) -> bool:
        return self._context.rule_options(rule.name, self._context.labels_for(finding)).enabled is not False

    def _begin(self, rule: Rule, subject: str, finding: AlertFinding, since: datetime) -> Incident:
        earlier = Incident.objects.filter(rule=rule.name, subject=subject, resolved_at__gte=self._now - _FLAP_WINDOW)
        began_at = min(filter(None, [finding.since, finding.happened_at, since]))
        incident = Incident(rule=rule.name, subject=subject, began_at=began_at, opened_at=self._now)
        incident.is_flapping, incident.changes = earlier.count() >= _FLAPS, _changes_before(finding, self._now)
        self._update(incident, finding)
        incident.record("opened", incident.summary, self._now, details=incident.evidence)
        if incident.is_flapping:
            incident.record("flapping", "It keeps coming back, so it will resolve only once it stays clear.", self._now)
        return incident

    def _update(self, incident: Incident, finding: AlertFinding) -> None:
        if incident.ended_at and _is_new_impact(finding, incident.ended_at):
            # An exit from before the impact ended does not say when a crash loop stopped serving again.
            is_dated = not finding.exits or (finding.since or self._now) >= incident.ended_at
            record.resume_impact(incident, min(finding.since or self._now, self._now) if is_dated else self._now)
        if incident.rule == ENDPOINT_DOWN:
            finding = self._with_exit(incident, finding)
        if incident.rule in LOAD_RULES and incident.pk:
            finding = self._with_regression(incident, finding)
        if MAX_FAILED_REPLICAS in finding.figures:
            finding = _with_worst_loss(incident, finding)
        before = (incident.evidence, incident.happened_at)
        self._describe(incident, finding)
        if finding.exits and before != (incident.evidence, incident.happened_at):
            # A crash loop's exits also belong to the incident that its first exit opened, which people were sent.
            of_subject = (self._open[rule].get(incident.subject) for rule in EXIT_RULES)
            for target in (incident, *(other for other in of_subject if other and other.pk == incident.parent_id)):
                record.record_exits(target, finding.exits)
        if finding.until:
            record.end_impact(incident, min(finding.until, self._now))

    def _describe(self, incident: Incident, finding: AlertFinding) -> None:
        context, labels = self._context, self._context.labels_for(finding)
        if severity := context.rule_options(incident.rule, labels).severity:
            finding = replace(finding, severity=Severity(severity))
        replicas = replicas_of(incident.rule, finding, context)
        must_resend = finding.must_resend or (
            incident.rule == REPLICA_DOWN and not set(replicas) <= set(incident.replicas)
        )
        # Once an incident is sent, its lists of affected endpoints and replicas are frozen until it must be sent again.
        # Endpoints and replicas that fail later get their own notifications.
        onset = latest_onset(incident, context)
        if incident.notified_at and not (must_resend or incident.has_news or onset > incident.notified_at):
            lost, replicas = incident.took_down, incident.replicas
        else:
            lost = took_down(incident.rule, finding, incident.began_at, context)
        others = (
            [name for name in lost if name != finding.endpoint]
            if incident.rule in (NODE_SILENT, *HARDWARE_FAULT_RULES)
            else []
        )
        diagnosis: dict[str, Any] = {name: getattr(finding, name) for name in record.DIAGNOSIS} | {
            "summary": finding.summary + (f". It affects {join_names(others)}" if others else ""),
            "log_lines": list(finding.log_lines),
            "evidence": [*finding.evidence, *incident.changes],
            "figures": dict(finding.figures),
        }
        is_better = not incident.pk or must_resend or record.is_better(diagnosis, incident)
        if incident.ended_at and not is_better:
            incident.change(labels=labels, happened_at=finding.happened_at)
            return
        is_worse = incident.pk and Severity(finding.severity).rank > Severity(incident.severity).rank
        was_stored, endpoint, node = (
            incident.pk,
            context.endpoints.get(finding.endpoint or ""),
            context.nodes.get(finding.node or ""),
        )
        changed = incident.change(
            **diagnosis,
            first_diagnosis={} if is_better else record.first_diagnosis_after(diagnosis, incident),
            endpoint=finding.endpoint,
            endpoint_pk=endpoint.row.pk if endpoint else None,
            node_pk=node.pk if node else incident.node_pk,
            happened_at=finding.happened_at,
            labels=labels,
            took_down=lost or (incident.took_down if finding.until else []),
            replicas=replicas,
        )
        if was_stored and changed & {"cause", "severity"}:
            text = f"It is now {incident.severity} ({cause_in_sentence(incident.cause)}): {incident.summary}"
            incident.record("changed", text, self._now, details=[*incident.evidence, f"Fix: {incident.fix}"])
        if must_resend and incident.notified_at:
            self._resend(incident, f"There is more to tell: {incident.summary}")
        elif finding.must_resend and incident.rule == SLO_BURN and incident.parent_id:
            incident.change(has_news=True)  # so that an old incident stops inhibiting it
        if is_worse:
            incident.change(acknowledged_at=None, acknowledged_by="")

    def _with_exit(self, outage: Incident, finding: AlertFinding) -> AlertFinding:
        """Add to an outage's finding the diagnosis and fix of the crash behind it.

        A health check alone shows only that the port is closed.
        """
        crashes = (
            other for other in self._by_endpoint[finding.endpoint] if other.rule in EXIT_RULES and other.is_ongoing
        )
        crash = next((other for other in reversed(list(crashes)) if other.cause not in ("unknown", "deliberate")), None)
        if crash is None:
            return finding
        return replace(
            finding,
            summary=f"{finding.summary}. {crash.summary}",
            evidence=[*finding.evidence, *(line for line in crash.evidence if line not in crash.changes)],
            fix=crash.fix,
            snippet=crash.snippet,
            log_lines=crash.log_lines,
            figures={**finding.figures, "exit_cause": crash.cause},
            must_resend=crash.notified_at is None and outage.figures.get("exit_cause") != crash.cause,
        )

    def _with_regression(self, slowdown: Incident, finding: AlertFinding) -> AlertFinding:
        """Add to a slowdown's finding the change and the way back of the regression that it inhibits.

        A verdict takes minutes, so the slowdown that a deploy causes is often sent before it.
        """
        regressions = (other for other in self._by_endpoint[finding.endpoint] if other.rule == REGRESSION)
        inhibited = (other for other in regressions if other.parent_id and other.is_ongoing)
        regression = next((other for other in inhibited if slowdown in list(lineage(other))[1:]), None)
        if regression is None:
            return finding
        change_id = regression.figures.get("change_id")
        return replace(
            finding,
            summary=f"{finding.summary}. {regression.summary}",
            evidence=[*(line for line in regression.evidence if line not in regression.changes), *finding.evidence],
            fix=f"{regression.fix} To keep the change: {finding.fix}",
            figures={**finding.figures, "change_id": change_id},
            must_resend=finding.must_resend or slowdown.figures.get("change_id") != change_id,
        )

    def _has_relapsed(self, incident: Incident) -> bool:
        """Return whether the impact resumed long enough ago to be news, and no notification since then has said so."""
        if incident.rule not in (NODE_SILENT, GpuLost.name, *EXIT_RULES, *OUTAGE_RULES) or not incident.is_ongoing:
            return False
        onset = latest_onset(incident, self._context)
        if not incident.notified_at or onset <= incident.notified_at or self._now - onset < _relapse_wait(incident):
            return False
        if continues_known_loop(incident, self._context):
            return False
        others = self._by_endpoint[incident.endpoint] if incident.endpoint else []
        outages = (
            other
            for other in others
            if other.rule == ENDPOINT_DOWN or (other.rule in (*EXIT_RULES, *OUTAGE_RULES) and other.took_down)
        )
        return not any(other.is_ongoing and other.notified_at and other.notified_at >= onset for other in outages)

    def _resend(self, incident: Incident, text: str) -> None:
        """Mark the incident to be sent again, and clear its acknowledgement, which applied to the earlier message."""
        if "has_news" in incident.change(has_news=True, acknowledged_at=None, acknowledged_by=""):
            incident.record("changed", text, self._now, details=incident.evidence)

    def _clear(self, incident: Incident) -> None:
        if incident.is_flapping and incident.clear_since is None:
            incident.change(clear_since=self._now)
        if not incident.clear_since or self._now - incident.clear_since >= self._context.settings.stable_after:
            self.resolve(incident, resolutions.cleared(incident, self._context))

    def resolve(self, incident: Incident, resolution: Resolution) -> None:
        incident.change(resolved_at=self._now, closed_as=resolution.closed_as, resolution=resolution.text)
        incident.record("resolved", resolution.text, self._now)
        del self._open[incident.rule][incident.subject]
        self.resolved.append(incident)


def _relapse_wait(incident: Incident) -> timedelta:
    """Return how long a new impact must last to be sent. A hang need only outlast the brief ones before it."""
    if incident.rule != STUCK_QUEUE:
        return RELAPSE
    waits = [length + _STALL_TOLERANCE for length in record.past_impacts(incident) if length < RELAPSE]
    return min(max(waits, default=timedelta(0)), RELAPSE)


def _with_worst_loss(incident: Incident, finding: AlertFinding) -> AlertFinding:
    """Keep the highest count of failed replicas that the incident has had, and send it again when that count rises."""
    before, now = incident.figures.get(MAX_FAILED_REPLICAS), finding.figures[MAX_FAILED_REPLICAS]
    if not (isinstance(before, int) and isinstance(now, int)):
        return finding
    figures = {**finding.figures, MAX_FAILED_REPLICAS: max(before, now)}
    return replace(finding, figures=figures, must_resend=now > before)


def _is_new_impact(finding: AlertFinding, ended_at: datetime) -> bool:
    """Return whether a finding means that an impact which had ended has begun again.

    A finding about a state does while that state lasts. A finding about an event does only if the event is new.
    """
    if finding.happened_at is None and finding.until:
        return finding.since is not None and finding.since >= ended_at
    return finding.happened_at is None or (finding.since or finding.happened_at) >= ended_at


def _changes_before(finding: AlertFinding, now: datetime) -> list[str]:
    """Return the endpoint's recent changes as evidence. Restarts are left out if the finding lists them."""
    if finding.endpoint is None:
        return []
    changes = Change.objects.filter(endpoint__name=finding.endpoint, at__gte=now - _CHANGES_WITHIN)
    listed = list(changes.exclude(kind="restart")[:_MAX_CHANGES])
    listed += [] if "restarts" in finding.figures else changes.filter(kind="restart")[:1]
    return [
        f"Before this, at {utc_text(change.at)}: {change.summary}."
        for change in sorted(listed, key=lambda change: change.at)
    ]
