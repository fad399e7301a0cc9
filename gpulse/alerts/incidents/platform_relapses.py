"""Decides when an exit's incident on a platform is news again. One such incident covers all the endpoint's replicas."""

from datetime import datetime, timedelta
from itertools import pairwise

from endpoints.models import State
from endpoints.snapshot import EndpointView
from gpulse.alerts.models import Incident
from gpulse.alerts.rule_kinds import CRASH_LOOP, EXIT_RULES
from gpulse.alerts.rules.base import RuleContext
from gpulse.clients.platforms.base import InstancePhase

# A crash loop that serves for less than this between two crashes is still the outage that people were told of.
_BRIEF_SERVICE = timedelta(minutes=1)
# A loop that then stays out this long may have died for good. With the default `group_wait`, and one check's delay, the
# page arrives within three minutes.
_LONG_OUTAGE = timedelta(seconds=160)
# The longest outage that a loop is expected to come back from: the kubelet's back-off of 5 min, and loading the model.
_MAX_CYCLE = timedelta(minutes=10)


def latest_onset(incident: Incident, context: RuleContext) -> datetime:
    """Return when the impact last began or, for an exit on a platform, spread to the whole endpoint."""
    endpoint = _platform_endpoint(incident, context)
    if endpoint is None or sum(replica.runs_engine for replica in endpoint.replicas) < 2:
        return incident.onset
    return max(incident.onset, endpoint.row.outage_since or incident.onset)


def continues_known_loop(incident: Incident, context: RuleContext) -> bool:
    """Return whether this is a crash loop that was already sent, and that has gone on as before since.

    It has not if it served for a while in between, or has now stayed out for longer than usual.
    """
    endpoint = _platform_endpoint(incident, context)
    if endpoint is None or (told_at := incident.notified_at) is None:
        return False
    if endpoint.row.outage_since and not (endpoint.row.state == State.CRASH_LOOPING and _was_sent_as_outage(incident)):
        return False
    instances = endpoint.row.instances.values()
    if not any(instance.is_recovering or instance.phase is InstancePhase.CRASH_LOOPING for instance in instances):
        return False
    entries = incident.timeline_entries
    if incident.rule != CRASH_LOOP and entries.filter(kind="exit", at__lte=told_at).count() < 2:
        return False
    turns = entries.filter(kind__in=("ended", "resumed")).order_by("pk").values_list("kind", "at")
    periods = [(kind, until, until - since) for (kind, since), (_, until) in pairwise(turns)]
    if any(kind == "ended" and until > told_at and length >= _BRIEF_SERVICE for kind, until, length in periods):
        return False
    onset = latest_onset(incident, context)
    relapses = [length for kind, _, length in periods if kind == "resumed"]
    # If the loop came back from a long outage last time, people need not be told of each further one.
    is_slow = onset == incident.onset and any(_LONG_OUTAGE <= length < _MAX_CYCLE for length in relapses[-1:])
    return context.now - onset < (_MAX_CYCLE if is_slow else _LONG_OUTAGE)


def _was_sent_as_outage(incident: Incident) -> bool:
    last = incident.notifications.last()
    return last is not None and bool(last.payload["took_down"])


def _platform_endpoint(incident: Incident, context: RuleContext) -> EndpointView | None:
    endpoint = context.endpoints.get(incident.endpoint or "")
    return endpoint if endpoint and endpoint.row.spec.platform and incident.rule in EXIT_RULES else None
