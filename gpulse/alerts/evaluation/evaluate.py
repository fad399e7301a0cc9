"""An evaluation pass: refresh the endpoints' states, run the rules that are due, and queue the notifications.

A pass runs every second. Urgent rules run in every pass, and the others in a full pass every `EVALUATION_INTERVAL`. A
rule always sees the whole fleet.
"""

import logging
from datetime import datetime, timedelta

from django.db import InterfaceError, OperationalError
from django.db.models import Q
from django.db.models.functions import Coalesce

from endpoints.models import DiscoveryRule
from endpoints.snapshot import FleetSnapshot
from endpoints.tasks import EndpointStateJob
from fleet.models import Event
from gpulse.alerts.apply_failure import load_apply_error
from gpulse.alerts.evaluation.clock_steps import follow_clock
from gpulse.alerts.evaluation.rule_state import RuleStateStore
from gpulse.alerts.evaluation.slowdowns import SlowdownExplainer, Verdicts
from gpulse.alerts.incidents.links import load_served_url
from gpulse.alerts.incidents.reconcile import IncidentReconciler
from gpulse.alerts.models import Incident, PendingAlert
from gpulse.alerts.notifications.notify import notify
from gpulse.alerts.rule_kinds import CRASH_LOOP, MASS_OUTAGE
from gpulse.alerts.rules import RULES
from gpulse.alerts.rules.base import EVALUATION_INTERVAL, OpenIncident, Rule, RuleContext, is_urgent
from gpulse.alerts.settings import AlertSettings
from gpulse.core.heartbeats import EVALUATION, MAX_PAUSE, read_all

logger = logging.getLogger(__name__)

_BETWEEN_PASSES = timedelta(seconds=1)


class Evaluator:
    """Runs one pass after another. Not thread-safe.

    Every full pass reads the events and the rules' state from the database again. The first pass is a full one, and so
    is the pass after a failure or a step of the clock.
    """

    def __init__(self) -> None:
        self._state_job = EndpointStateJob()
        self._rule_state = RuleStateStore()
        self._slowdowns = SlowdownExplainer()
        self._events: dict[int, Event] = {}
        self._discovery_rules: list[DiscoveryRule] = []
        self._apply_error = ""
        self._full_pass_at: datetime | None = None
        self._fires_at: dict[str, datetime | None] = {}  # by rule: when its next pending alert may fire
        self._has_failed: dict[Rule, bool] = {}  # whether each rule's last run raised, or could not be stored

    def run(self, now: datetime) -> None:
        """Run a pass. If it raises, the caller must not record the evaluation heartbeat, so that the watchdog pages."""
        full_pass_at, self._full_pass_at = self._full_pass_at, None
        has_jumped = follow_clock(now)
        is_full = has_jumped or _is_full_pass_due(full_pass_at, now)
        self._rule_state.begin_pass(is_full=is_full)
        if is_full:
            load_served_url()
            self._events = {}
            self._discovery_rules = list(DiscoveryRule.objects.defer("settings", "findings_json"))
            self._apply_error = load_apply_error()
        context = self._load_context(now, is_full=is_full)
        self._run_rules([rule for rule in RULES if is_full or self._is_due(rule, now)], context)
        context.snapshot.release_references()
        self._full_pass_at = now if is_full else full_pass_at

    def _is_due(self, rule: Rule, now: datetime) -> bool:
        """Return whether the rule must run before the next full pass."""
        fires_at = self._fires_at.get(rule.name)
        return is_urgent(rule) or (fires_at is not None and fires_at <= now)

    def _load_context(self, now: datetime, *, is_full: bool) -> RuleContext:
        # Read heartbeats before nodes. A later heartbeat could claim that reports were ingested which the nodes do not
        # show yet.
        heartbeats = read_all()
        snapshot, statuses = self._state_job.run(now, is_full=is_full)
        settings = AlertSettings.load()
        events = self._load_events(snapshot, now - settings.stable_after)
        open_incidents = Incident.objects.filter(resolved_at=None).order_by().values_list(*OpenIncident._fields)
        return RuleContext(
            snapshot,
            settings,
            exits=[event for event in events if event.kind == "engine-exit"],
            events=[event for event in events if event.kind != "engine-exit"],
            rule_state=self._rule_state,
            heartbeats=heartbeats,
            open_incidents=list(map(OpenIncident._make, open_incidents)),
            loops_ended=_loops_ended(now - settings.stable_after),
            discovery_rules=self._discovery_rules,
            apply_error=self._apply_error,
            statuses=statuses,
            failed_rules=[rule for rule, failed in self._has_failed.items() if failed] if self._has_failed else None,
        )

    def _load_events(self, snapshot: FleetSnapshot, since: datetime) -> list[Event]:
        """Return the events since that time, oldest first. Only those that the last pass did not have are fetched."""
        wanted = Q(at__gte=since)
        # An engine's `ended_at` is later than its exit event. Load the event for as long as the engine counts as
        # recently ended.
        if ended := [engine for engine in snapshot.engines if engine.ended_at and engine.ended_at > since]:
            nodes, launches = {engine.node_id for engine in ended}, {engine.launch_id for engine in ended}
            wanted |= Q(node__in=nodes, launch_id__in=launches)
        ids = list(Event.objects.filter(wanted).order_by("at", "pk").values_list("pk", flat=True))
        known = self._events | Event.objects.in_bulk([pk for pk in ids if pk not in self._events])
        self._events = {pk: known[pk] for pk in ids if pk in known}
        return list(self._events.values())

    def _run_rules(self, rules: list[Rule], context: RuleContext) -> None:
        verdicts: Verdicts = []
        for rule in [rule for rule in rules if rule.name != MASS_OUTAGE]:  # `notify` evaluates mass-outage
            self._fires_at[rule.name] = None
            try:
                verdicts.append((rule, rule.evaluate(context)))
            except Exception:
                self._has_failed[rule] = True
                logger.exception("The rule %s failed; the others go on", rule.name)
        # After a pause of gpulse, pending alerts start again, since nothing shows that they held throughout the pause.
        last = context.heartbeats.get(EVALUATION)
        if last and context.now - last.at > MAX_PAUSE + context.settings.pending:
            PendingAlert.objects.all().delete()
        verdicts = self._slowdowns.explained(verdicts, context)
        if not self._commit(verdicts, context):
            # Commit the rules one by one, so that a finding which cannot be stored does not block the other rules.
            stored = [self._commit([of_rule], context) for of_rule in verdicts]
            if not any(stored):
                raise RuntimeError("no rule's verdicts could be stored")

    def _commit(self, verdicts: Verdicts, context: RuleContext) -> bool:
        """Store the incidents and their notifications in one transaction, and return whether that succeeded."""
        try:
            with self._rule_state.saving([rule.name for rule, _ in verdicts]):
                incidents = IncidentReconciler(context)
                fires_at = {rule.name: incidents.reconcile(rule, found) for rule, found in verdicts}
                notify(incidents, context)
        except (OperationalError, InterfaceError):
            raise
        except Exception:
            if len(verdicts) == 1:
                self._has_failed[verdicts[0][0]] = True
                logger.exception("What the rule %s found could not be stored", verdicts[0][0].name)
            return False
        self._fires_at |= fires_at
        self._has_failed |= {rule: False for rule, _ in verdicts}
        return True


def evaluate(now: datetime) -> None:
    """Run a single full pass."""
    Evaluator().run(now)


def _is_full_pass_due(last_at: datetime | None, now: datetime) -> bool:
    """Return whether the next pass would be too late for a full one, or the clock has gone back."""
    return last_at is None or not last_at <= now <= last_at + EVALUATION_INTERVAL - _BETWEEN_PASSES


def _loops_ended(recently: datetime) -> dict[str, datetime | None]:
    # Sorted here, since SQLite would read every past incident to return them in order.
    loops = Incident.objects.filter(Q(resolved_at=None) | Q(resolved_at__gte=recently), rule=CRASH_LOOP).order_by()
    rows = sorted(loops.values_list("pk", "subject", Coalesce("ended_at", "resolved_at")))
    return {subject: ended_at for _, subject, ended_at in rows}
