"""Decides what each receiver is owed. It runs in the transaction that changed the incidents."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from alerts.causation import NODE_SILENT, RECOVERY, Candidates, find_parent, is_released, must_wait
from alerts.matching import has_labels
from alerts.models import Incident, Notification, Receiver, Severity
from alerts.payload import IncidentOut
from alerts.rules.base import Facts, clock
from alerts.silencing import Hush, hush_for, hushes_at

Kind = Notification.Kind
# An event that is this old when we first hear of it was replayed, and is history.
_STALE = timedelta(minutes=5)


def notify(open_incidents: Sequence[Incident], resolved: Sequence[Incident], facts: Facts) -> None:
    if not (open_incidents or resolved):
        return
    receivers, now = list(Receiver.objects.all()), facts.now
    for incident in resolved:
        for receiver in receivers:
            if str(receiver.pk) in incident.told:  # whatever has been silenced or rerouted since
                _owe(receiver, incident, Kind.RESOLVED, facts)

    hushes = hushes_at(now, facts.settings)
    _link(open_incidents, hushes, facts)
    silent = {incident.node for incident in open_incidents if incident.rule == NODE_SILENT}
    for incident in open_incidents:
        hush = hush_for(incident, hushes)
        if incident.silenced_until != (until := hush.until if hush else None):
            text = f"Silenced until {clock(hush.until)} by {hush.name}." if hush else "It is no longer silenced."
            incident.record("silenced" if hush else "unsilenced", text, now)
            incident.silenced_until = until
            incident.save(update_fields=["silenced_until"])
        if hush or incident.parent_id:
            continue
        if not incident.told and (_is_history(incident) or must_wait(incident, facts, silent)):
            continue
        owed = [(receiver, kind) for receiver in receivers if (kind := _kind_owed(incident, receiver, facts))]
        for receiver, kind in owed:
            _owe(receiver, incident, kind, facts)
            incident.told[str(receiver.pk)] = [incident.cause, incident.severity, now.isoformat()]
        if owed:
            incident.save(update_fields=["told"])


def _link(open_incidents: Sequence[Incident], hushes: list[Hush], facts: Facts) -> None:
    """Only an incident that nobody has been told of can be put down to another."""
    untold = [incident for incident in open_incidents if not incident.told]
    if not untold:
        return
    recent = Incident.objects.filter(resolved_at__gte=facts.now - RECOVERY).defer("log_lines", "charts")
    known = {one.pk: one for one in (*open_incidents, *recent)}
    causes = Candidates([one for one in known.values() if one.told or _may_stand_for_others(one, hushes)])
    for incident in untold:
        parent = known.get(incident.parent_id or 0) or incident.parent
        if parent and is_released(incident, parent, facts):
            incident.parent = None
            incident.save(update_fields=["parent"])
            incident.record("released", f"It has outlasted incident {parent.pk}, and now stands alone.", facts.now)
        elif parent is None:
            parent = find_parent(incident, causes, facts)
            parent = (known.get(parent.parent_id or 0) or parent) if parent else None
            if parent and parent is not incident and not is_released(incident, parent, facts):
                incident.parent = parent
                incident.save(update_fields=["parent"])
                incident.record("explained", f"Put down to incident {parent.pk}: {parent.summary}", facts.now)


def _may_stand_for_others(incident: Incident, hushes: list[Hush]) -> bool:
    """A silence on a node or an endpoint covers what follows from it. One on a rule covers that rule alone."""
    matchers = [hush.matcher for hush in hushes if hush.matcher.matches(incident)]
    return not (_is_history(incident) or (matchers and all(matcher.rule for matcher in matchers)))


def _is_routed(incident: Incident, receiver: Receiver, facts: Facts) -> bool:
    """Whoever would have heard of an endpoint's outage hears of what took it down."""
    label_sets = [incident.labels, *(facts.labels_of(incident.node, name) for name in incident.took_down)]
    is_grave_enough = Severity(incident.severity).rank >= Severity(receiver.min_severity).rank
    return is_grave_enough and any(has_labels(labels, receiver.labels) for labels in label_sets)


def _is_history(incident: Incident) -> bool:
    is_event = incident.happened_at is not None and incident.rule != "crash-loop"
    return is_event and incident.happened_at is not None and incident.opened_at - incident.happened_at > _STALE


def _kind_owed(incident: Incident, receiver: Receiver, facts: Facts) -> Notification.Kind | None:
    if (told := incident.told.get(str(receiver.pk))) is None:
        return Kind.FIRING if receiver.takes_incidents and _is_routed(incident, receiver, facts) else None
    cause, severity, told_at = told
    # Figures move all the time. Only another cause or severity is news, and not even that while it flaps.
    is_worse = Severity(incident.severity).rank > Severity(severity).rank
    if is_worse or ((cause, severity) != (incident.cause, incident.severity) and not incident.is_flapping):
        return Kind.CHANGED
    every = facts.settings.repeat_interval
    is_wanted = every and incident.acknowledged_at is None and incident.clear_since is None
    if is_wanted and facts.now - datetime.fromisoformat(told_at) >= every:
        # One that is still waiting to be sent says the same.
        return None if receiver.notifications.filter(Notification.WAITING, incident=incident).exists() else Kind.REPEAT
    return None


def _owe(receiver: Receiver, incident: Incident, kind: Notification.Kind, facts: Facts) -> None:
    Notification.objects.create(
        receiver=receiver,
        incident=incident,
        kind=kind,
        payload=IncidentOut.model_validate(incident).model_dump(mode="json"),
        created_at=facts.now,
        due_at=facts.now + facts.settings.group_wait,
    )
