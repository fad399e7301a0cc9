"""One evaluation pass: link replicas to engines, refresh states, run the rules, and queue the notifications."""

import logging
import sys
from collections.abc import Mapping
from datetime import datetime

from django.db import InterfaceError, OperationalError, transaction
from django.db.models import Max, Q
from django.db.models.functions import Coalesce

from endpoints.linking.linker import Linker
from endpoints.snapshot import FleetSnapshot, load_stored_snapshot
from endpoints.state.refresh import refresh_states
from fleet.models import Event
from gpulse.alerts.evaluation.clock_steps import follow_clock
from gpulse.alerts.evaluation.rule_state import RuleStateStore
from gpulse.alerts.evaluation.schedule import MAX_PER_PASS, EvaluationSchedule
from gpulse.alerts.evaluation.scope import EvaluationScope
from gpulse.alerts.incidents.links import load_served_url
from gpulse.alerts.incidents.reconcile import IncidentReconciler
from gpulse.alerts.models import Incident, PendingAlert, RuleState
from gpulse.alerts.notifications.notify import notify
from gpulse.alerts.rule_kinds import MASS_OUTAGE
from gpulse.alerts.rules import RULES
from gpulse.alerts.rules.base import Rule, RuleContext, RuleVerdict
from gpulse.alerts.rules.restarts import CrashLoop
from gpulse.alerts.settings import AlertSettings
from gpulse.core.heartbeats import EVALUATION, MAX_PAUSE
from gpulse.core.models import Heartbeat

logger = logging.getLogger(__name__)
Verdicts = list[tuple[Rule, Mapping[str, RuleVerdict]]]
ActiveSubjects = dict[str, datetime | None]

_SCHEDULE = EvaluationSchedule()
_LINKER = Linker()


def evaluate(now: datetime, *, everything: bool = False) -> None:
    """Evaluate the nodes and endpoints that are due, or with `everything` the whole fleet. Not thread-safe."""
    follow_clock(now)
    load_served_url()
    schedule, linker, most = (
        (EvaluationSchedule(), Linker(), sys.maxsize) if everything else (_SCHEDULE, _LINKER, MAX_PER_PASS)
    )
    # Read heartbeats before nodes. A later heartbeat could claim that reports were ingested which the nodes do not show
    # yet.
    heartbeats = {heartbeat.name: heartbeat for heartbeat in Heartbeat.objects.all()}
    settings, snapshot = AlertSettings.load(), load_stored_snapshot(now)
    linker.link(snapshot)
    recent = Event.objects.filter(at__gte=now - settings.stable_after).order_by()
    newest_events = dict(recent.values_list("node_id").annotate(Max("pk")))
    schedule.note(snapshot, settings, heartbeats, newest_events)
    endpoints = schedule.due_endpoints(snapshot, most)
    statuses = {view.row.pk: refresh_states(view, now) for view in endpoints}
    part = schedule.due_part(snapshot, endpoints, most)
    scope = EvaluationScope(part)

    events = _recent_events(part, settings, newest_events)
    context = RuleContext(
        part,
        settings,
        exits=[event for event in events if event.kind == "engine-exit"],
        events=[event for event in events if event.kind != "engine-exit"],
        heartbeats=heartbeats,
        loops_ended=_loops_ended(now - settings.stable_after),
        rule_state=_load_rule_state(scope, with_orphans=schedule.has_lost_owners),
        _statuses=statuses,
    )
    schedule.mark_evaluated(part, _run_rules(context, scope), scope.owner_of)
    snapshot.release_references()


def _run_rules(context: RuleContext, scope: EvaluationScope) -> ActiveSubjects:
    verdicts: Verdicts = []
    for rule in [rule for rule in RULES if rule.name != MASS_OUTAGE]:  # `notify` evaluates mass-outage
        try:
            verdicts.append((rule, rule.evaluate(context)))
        except Exception:
            logger.exception("The rule %s failed; the others go on", rule.name)
    # After a pause of gpulse, pending alerts start again, since nothing shows that they held throughout the pause.
    last = context.heartbeats.get(EVALUATION)
    if last and context.now - last.at > MAX_PAUSE + context.settings.pending:
        PendingAlert.objects.all().delete()
    active_subjects: ActiveSubjects = {}
    if not _commit(verdicts, context, scope, active_subjects):
        # Commit the rules one by one, so that a finding which cannot be stored does not block the other rules.
        stored = [_commit([of_rule], context, scope, active_subjects) for of_rule in verdicts]
        if not any(stored):  # raising prevents the evaluation heartbeat, so the watchdog pages
            raise RuntimeError("no rule's verdicts could be stored")
    return active_subjects


def _commit(verdicts: Verdicts, context: RuleContext, scope: EvaluationScope, active_subjects: ActiveSubjects) -> bool:
    """Store the incidents and their notifications in one transaction, and return whether that succeeded."""
    try:
        with transaction.atomic():
            incidents = IncidentReconciler(context, scope.covers)
            for rule, found in verdicts:
                incidents.reconcile(rule, found)
            notify(incidents, context)
            context.rule_state.store({rule.name for rule, _ in verdicts})
    except (OperationalError, InterfaceError):
        raise
    except Exception:
        if len(verdicts) == 1:
            logger.exception("What the rule %s found could not be stored", verdicts[0][0].name)
        return False
    active_subjects |= {
        subject: at for subject, at in incidents.active_subjects.items() if not active_subjects.get(subject)
    }
    return True


def _recent_events(part: FleetSnapshot, settings: AlertSettings, newest_events: Mapping[int, int]) -> list[Event]:
    recently = part.now - settings.stable_after
    engines = [
        *part.engines,
        *(launch for view in part.endpoints for replica in view.servers for launch in replica.launches),
    ]
    nodes = newest_events.keys() & {*(node.id for node in part.nodes), *(engine.node_id for engine in engines)}
    # An engine's `ended_at` is later than its exit event. Load the event for as long as the engine counts as recently
    # ended.
    ended = [engine for engine in engines if engine.ended_at and engine.ended_at > recently]
    if not (nodes or ended):
        return []
    since = min([recently, *(engine.started_at for engine in ended)])
    of_ended = Q(node__in={engine.node_id for engine in ended}, at__gte=since, kind="engine-exit")
    return list(Event.objects.filter(Q(node__in=nodes, at__gte=recently) | of_ended).order_by("at"))


def _loops_ended(recently: datetime) -> dict[str, datetime | None]:
    loops = Incident.objects.filter(Q(resolved_at=None) | Q(resolved_at__gte=recently), rule=CrashLoop.name)
    return dict(loops.order_by("pk").values_list("subject", Coalesce("ended_at", "resolved_at")))


def _load_rule_state(scope: EvaluationScope, *, with_orphans: bool) -> RuleStateStore:
    if with_orphans:
        return RuleStateStore(row for row in RuleState.objects.all() if scope.covers(row.subject))
    return RuleStateStore(RuleState.objects.filter(subject__in=scope.state_subjects))
