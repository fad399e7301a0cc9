"""Records the probes that agents have made on their own nodes, in place of this server's."""

import math
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Q
from pydantic import ValidationError

from endpoints import history
from endpoints.models import Replica
from endpoints.probe_policy import why_no_generation, why_not_checked
from fleet.cached_rows import NODES
from fleet.ingest.clock_skew import TOLERANCE as CLOCK_TOLERANCE
from fleet.models import Node
from gpulse.clients.addresses import host_and_port, is_loopback
from gpulse.clients.generation_probe import Generation
from gpulse.clients.health_check import HealthCheck
from gpulse.core.db import bulk
from gpulse.core.models import Sample
from gpulse.core.runtime.machine import shares_loopback_with
from gpulse.protocol.report import ProbedServer, RelayedGeneration
from probes import rows

# Longer than the gap between two ticks, and short enough that this server's probes soon take over again.
_HOLD = timedelta(seconds=10)
_MAX_CHECK_DURATION = timedelta(seconds=40)
_OWN_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


def record_relayed_probes(now: datetime) -> None:
    """Call it before claiming probes, so that none is started that the node has made."""
    relaying = Node.objects.filter(relays_probes=True)
    nodes = {node.pk: node for node in NODES.find(relaying.order_by().values_list("pk", "row_version"))}
    if not nodes:
        return
    by_name = {node.name: node for node in nodes.values()}
    links = Replica.engines.through.objects.filter(engine__node__relays_probes=True, engine__ended_at=None)
    launches = {
        replica_id: (nodes[node_id], launch_id)
        for replica_id, node_id, launch_id in links.values_list("replica_id", "engine__node_id", "engine__launch_id")
        if node_id in nodes
    }
    is_theirs = Q(pk__in=links.values("replica_id")) | Q(node_name__in=relaying.values("name"))
    to_hold: set[int] = set()
    to_feed: dict[int, tuple[str, Node, ProbedServer]] = {}
    for replica in rows.replicas(Replica.objects.filter(is_theirs, retired_at=None, is_gateway=False).exclude(url="")):
        node, launch_id = launches.get(replica.pk, (None, None))
        if replica.node_name and (node is None or node.name != replica.node_name):
            node, launch_id = by_name.get(replica.node_name), None
        if node and not why_not_checked(replica) and (probed := _probed_for(replica, node, launch_id)):
            is_fresh = _is_fresh(node, probed, now)
            if (is_fresh or _is_out_of_reach(replica, node)) and _needs_holding(replica, now):
                to_hold.add(replica.pk)
            if (
                is_fresh
                and _may_have_new_results(replica, node, probed)
                and _apply_results(rows.editable_copy(replica), node, probed, now) is not None
            ):
                to_feed[replica.pk] = replica.url, node, probed
    if to_hold or to_feed:
        _record(to_hold, to_feed, now)


def _probed_for(replica: Replica, node: Node, launch_id: str | None) -> ProbedServer | None:
    servers = node.report.probed if node.report else []
    at_its_address = (one for one in servers if replica.node_name and _is_same_url(one.url, replica.url))
    of_its_engine = (one for one in servers if launch_id and one.engine_id == launch_id)
    return next(at_its_address, None) or next(of_its_engine, None)


def _is_same_url(relayed: str, ours: str) -> bool:
    def spelt(url: str) -> str:
        host = host_and_port(url)[0]
        return url.replace(f"[{host}]" if ":" in host else host, "localhost", 1) if host in _OWN_LOOPBACK else url

    try:
        return spelt(relayed) == spelt(ours)
    except ValueError:
        return False


def _is_fresh(node: Node, probed: ProbedServer, now: datetime) -> bool:
    # A check that has not finished yet will soon, and our own in between would be another view of it.
    at = node.to_server_time(probed.check.at) if probed.check else node.last_seen
    return node.is_live(now) and at is not None and now - at <= node.report_timeout + _MAX_CHECK_DURATION


def _needs_holding(replica: Replica, now: datetime) -> bool:
    soonest, latest = sorted((replica.check_due_at, replica.generation_due_at))
    is_claimed = latest > now + 1.5 * _HOLD
    return soonest < now + _HOLD / 2 or is_claimed


def _may_have_new_results(replica: Replica, node: Node, probed: ProbedServer) -> bool:
    """A report is looked at on each tick until the next, so most looks end here."""
    seen = replica.observation
    times = [(probed.check.at, seen.checked_at)] if probed.check else []
    times += [(one.at, seen.last_probe.at if seen.last_probe else None) for one in probed.generations]
    return probed.waiting is not None or any(last is None or node.to_server_time(at) > last for at, last in times)


def _is_out_of_reach(replica: Replica, node: Node) -> bool:
    """Our own probe of another machine's loopback would find something else, or call it down."""
    is_here = node.report is not None and shares_loopback_with(node.report.host.boot_id)
    return is_loopback(host_and_port(replica.url)[0]) and not is_here


@transaction.atomic
def _record(to_hold: set[int], to_feed: dict[int, tuple[str, Node, ProbedServer]], now: datetime) -> None:
    """Fed again under the lock, since another worker may have been at the same result."""
    held, fed, samples = [], [], []
    for replica in map(rows.editable_copy, rows.locked(Replica.objects.filter(pk__in={*to_hold, *to_feed}))):
        if replica.pk in to_hold:  # this also voids the claim of any probe of ours that is in flight
            replica.check_due_at = replica.generation_due_at = now + _HOLD
            held.append(replica)
        if replica.pk in to_feed:
            url, node, probed = to_feed[replica.pk]
            if replica.url == url and (new_samples := _apply_results(replica, node, probed, now)) is not None:
                replica.observation_json = replica.observation.model_dump_json(exclude_defaults=True)
                fed.append(replica)
                samples += new_samples
    bulk.update(held, rows.DUE_FIELDS)
    rows.save(fed, samples)


def _apply_results(replica: Replica, node: Node, probed: ProbedServer, now: datetime) -> list[Sample] | None:
    """Adds what is new to the observation, in memory. None if nothing is."""
    seen, samples = replica.observation, []

    def sent_at(node_time: float, at: datetime) -> datetime:
        """Probes go one after another, so an earlier time is from before the node's clock stepped forward."""
        return min(max([node.to_server_time(node_time), *(probe.at for probe in seen.probes[-1:])]), at)

    def if_new(node_time: float, last: datetime | None) -> datetime | None:
        at = node.to_server_time(node_time)
        return at if (last is None or at > last) and at <= now + 2 * CLOCK_TOLERANCE else None

    try:
        check = probed.check and HealthCheck.model_validate(probed.check.model_dump(exclude_none=True))
        generations = _since_clock_step(probed)
        results = [Generation.model_validate(one.model_dump(exclude_none=True)) for one in generations]
    except ValidationError:  # a newer agent's word for an outcome
        return None
    if probed.check and check and (at := if_new(probed.check.at, seen.checked_at)):
        if seen.checked_at and at - seen.checked_at > node.report_timeout + _MAX_CHECK_DURATION:
            seen.add_gap(seen.checked_at, at)
        earlier = seen.model_copy()
        seen.add_check(check, at, node.report.host.boot_id if node.report else None)
        samples.append(history.check_sample(replica, earlier, seen, at))
    # With an agent that sends none, an old probe's outcome would stand as the last word for ever.
    if why_no_generation(replica) or not probed.generates:
        seen.forget_generations()
        return samples or None
    for relayed, result in zip(generations, results, strict=True):
        if at := if_new(relayed.at, seen.last_probe.at if seen.last_probe else None):
            seen.add_generation(result, sent_at(relayed.sent_at, at), at)
            samples.append(history.generation_sample(replica, result, at))
    last_word = seen.unanswered.as_of if seen.unanswered else seen.last_probe.at if seen.last_probe else None
    if probed.waiting and (at := if_new(probed.waiting.as_of, last_word)):
        seen.add_waiting(sent_at(probed.waiting.sent_at, at), at)
        return samples
    return samples or None


def _since_clock_step(probed: ProbedServer) -> list[RelayedGeneration]:
    """Without the results from before the node's clock was set back, which would be taken for new ones later."""
    kept: list[RelayedGeneration] = []
    next_at = probed.waiting.sent_at if probed.waiting else math.inf
    for generation in reversed(probed.generations):
        if generation.at > next_at + CLOCK_TOLERANCE.total_seconds():
            break
        kept.insert(0, generation)
        next_at = generation.at
    return kept
