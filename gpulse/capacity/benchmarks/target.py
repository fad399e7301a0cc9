"""Decides whether an endpoint may be benchmarked, which URL gets the load, and which replicas are behind that URL."""

from dataclasses import dataclass
from datetime import datetime

from endpoints.models import State
from endpoints.probe_policy import needs_router
from endpoints.snapshot import EndpointView, FleetSnapshot, ReplicaView
from endpoints.snapshot_loader import load_snapshot
from gpulse.clients.addresses import is_billed
from gpulse.clients.engines.generic import PlainHttp
from gpulse.clients.generation_probe import EMBEDDINGS_PATH
from gpulse.common.errors import InputError

_WITHOUT_COMPLETIONS = (PlainHttp.name, "triton")
WORKING_STATES = (State.SERVING, State.SATURATED, State.DEGRADED)
_NOT_READY_STATES = (State.DOWN, State.STUCK, State.CRASH_LOOPING, State.STARTING, State.SLEEPING, State.DRAINING)


class RunRefused(InputError):
    """The request is valid, but the state of the endpoint or the run does not allow it."""


@dataclass(frozen=True)
class RunTarget:
    url: str
    replicas: list[ReplicaView]  # empty if the replicas behind a gateway are unknown


def view_named(name: str, now: datetime) -> EndpointView:
    if view := next((view for view in load_snapshot(now).endpoints if view.row.name == name), None):
        return view
    raise InputError(f"there is no endpoint named {name}")


def view_by_id(snapshot: FleetSnapshot, endpoint_id: int | None) -> EndpointView | None:
    return next((view for view in snapshot.endpoints if view.row.pk == endpoint_id), None)


def reachable_replicas(endpoint: EndpointView) -> list[ReplicaView]:
    return [
        replica
        for replica in endpoint.replicas
        if replica.row.url and replica.runs_engine and not replica.row.hold and not needs_router(replica.row)
    ]


def working_replicas(endpoint: EndpointView) -> list[ReplicaView]:
    return [
        replica
        for replica in endpoint.counted(endpoint.replicas)
        if replica.runs_engine and replica.row.state in WORKING_STATES
    ]


def refusal_reason(endpoint: EndpointView) -> str | None:
    """Return why the endpoint cannot be benchmarked, whichever replica is chosen, or None if it can."""
    name, spec = endpoint.row.name, endpoint.row.spec
    urls = [url for url in (spec.url, *(replica.row.url for replica in reachable_replicas(endpoint))) if url]
    if endpoint.engine in _WITHOUT_COMPLETIONS:
        return f"{name} is not an engine with an OpenAI-compatible route for text"
    if any(replica.observation.probe_path == EMBEDDINGS_PATH for replica in endpoint.probed):
        return f"{name} serves embeddings and generates no text; `gpulse bench` can test it"
    if (spec.runpod or any(map(is_billed, urls))) and spec.allow_benchmarks != "billed":
        return f"{name} bills for its load; set `allow_benchmarks: billed` to accept the cost"
    if not spec.allow_benchmarks:
        return f"{name} does not allow benchmarks; set `allow_benchmarks: true` in its settings"
    if not urls:
        return f"{name} has no URL that gpulse can send requests to; give it a `url`"
    return None


def target_of(endpoint: EndpointView, replica_key: str | None) -> RunTarget:
    """Return the target for the given replica. The default is the endpoint's gateway, or else its only replica."""
    if reason := refusal_reason(endpoint):
        raise RunRefused(reason)
    name, gateway_url = endpoint.row.name, endpoint.row.spec.gateway_url
    if endpoint.row.spec.runpod:
        gateway_url = endpoint.row.spec.url
    if replica_key is None and gateway_url:
        _check_ready(name, endpoint.row.state)
        return RunTarget(gateway_url, working_replicas(endpoint))
    reachable = reachable_replicas(endpoint)
    chosen = [replica for replica in reachable if replica_key in (None, replica.row.key, replica.row.url)]
    if len(chosen) != 1:
        problem = "no gateway" if replica_key is None else "no such replica"
        keys = ", ".join(replica.row.key for replica in reachable[:5]) + ", ..." * (len(reachable) > 5)
        raise InputError(f"{name} has {problem}; " + (f"choose one of {keys}" if keys else "use its gateway"))
    _check_ready(chosen[0].name, chosen[0].row.state)
    return RunTarget(chosen[0].row.url, chosen)


def _check_ready(name: str, state: str) -> None:
    if state in _NOT_READY_STATES:
        raise RunRefused(f"{name} is {state}, so there is nothing to measure")
