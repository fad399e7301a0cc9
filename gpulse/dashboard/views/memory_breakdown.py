"""Each running engine's ledger and advice, as a page and an API route."""

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone

from endpoints.api.memory import describe_breakdown
from endpoints.memory.breakdowns import FleetMemory
from endpoints.memory.gpu_occupancy import engine_subject, replica_subject
from endpoints.snapshot import FleetSnapshot, load_snapshot
from fleet.models import Node
from gpulse.dashboard.memory_bar import rank_bars


def _nodes_of(picture: FleetSnapshot, subject: str | None) -> list[Node]:
    """Those whose cards it may hold."""
    engines = [one for one in picture.engines if engine_subject(one.node_id, one.slot) == subject]
    replicas = [one for engine in engines for one in picture.replicas_on(engine.node)]
    replicas += [one for one in picture.replicas if replica_subject(one) == subject]
    return [*(engine.node for engine in engines), *(node for replica in replicas for node in replica.nodes)]


def page(request: HttpRequest) -> HttpResponse:
    picture, subject = load_snapshot(timezone.now()), request.GET.get("of")
    memory = FleetMemory(picture)
    engines = (one for node in _nodes_of(picture, subject) for one in memory.engines_of(node))
    engine = next((one for one in engines if one.occupant.subject == subject), None)
    if engine is None:
        raise Http404
    found = describe_breakdown(engine)
    ranks = rank_bars(found.ranks, found.limiting_rank)
    return render(
        request, "ledger.html", {"title": f"Memory of {found.name}", "engine": engine, "answer": found, "ranks": ranks}
    )
