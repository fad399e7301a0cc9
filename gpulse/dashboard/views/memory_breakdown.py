"""The page with one running engine's memory breakdown, and the settings that would free memory."""

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone

from endpoints.api.memory import describe_breakdown
from endpoints.memory.breakdowns import FleetMemory
from endpoints.memory.gpu_occupancy import engine_subject, replica_subject
from endpoints.snapshot import FleetSnapshot
from endpoints.snapshot_loader import load_snapshot
from fleet.models import Node
from gpulse.dashboard.memory_bar import rank_bars


def _nodes_of(snapshot: FleetSnapshot, subject: str | None) -> list[Node]:
    """Return the nodes on which the engine or replica named by `subject` may hold GPUs."""
    engines = [engine for engine in snapshot.engines if engine_subject(engine.node_id, engine.slot) == subject]
    replicas = [replica for engine in engines for replica in snapshot.replicas_on(engine.node)]
    replicas += [replica for replica in snapshot.replicas if replica_subject(replica) == subject]
    return [*(engine.node for engine in engines), *(node for replica in replicas for node in replica.nodes)]


def page(request: HttpRequest) -> HttpResponse:
    snapshot, subject = load_snapshot(timezone.now()), request.GET.get("of")
    memory = FleetMemory(snapshot)
    engines = (candidate for node in _nodes_of(snapshot, subject) for candidate in memory.engines_of(node))
    engine = next((candidate for candidate in engines if candidate.occupant.subject == subject), None)
    if engine is None:
        raise Http404
    result = describe_breakdown(engine)
    ranks = rank_bars(result.ranks, result.limiting_rank)
    return render(
        request,
        "memory_breakdown.html",
        {"title": f"Memory breakdown of {result.name}", "engine": engine, "result": result, "ranks": ranks},
    )
