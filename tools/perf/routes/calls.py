"""Lists the requests to measure: at least one for each route in the URL configuration, and each of its methods.

A route is called with no query and no body unless `_examples` has some for it. If that request is refused, the
benchmark reports a failure, so a new route cannot be left out.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from django.urls import URLResolver, get_resolver
from django.utils import timezone

from endpoints.models import Change, Endpoint
from fleet.models import Engine, Node
from gpulse.alerts.models import Incident, Silence
from gpulse.capacity.models import Run
from gpulse.core.models import Token
from gpulse.fleetfile.export import export_fleet
from tests.capacity.benchmarks import samples
from tests.dashboard.least_roles import LEAST_ROLES
from tools.perf.load.nodes import endpoint_name, node_name
from tools.perf.routes.fleet import PASSWORD, deployment_of

API = "/api/v1"
LOG = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.94 GiB.\n"
STARTUP = {"log": "Model loading took 14.99 GiB\nAvailable KV cache memory: 51.38 GiB\n", "gpus": "2x H100"}
_APPLIED_PER_ENDPOINT = 10  # so 5,000 new endpoints in the large fleet


@dataclass(frozen=True)
class Call:
    query: str = ""
    body: Any = None  # to the API, bytes or what becomes JSON; to a page, a form's fields, with bytes for a file
    form_page: str | None = None  # the page whose form is sent, with its hidden fields and current values
    status: int | None = None  # the expected status, if the request is refused by design
    label: str = ""
    method: str = field(default="GET", kw_only=True)
    route: str = field(default="", kw_only=True)
    path: str = field(default="", kw_only=True)

    @property
    def name(self) -> str:
        return " ".join(filter(None, [self.method, self.route + (self.query and f"?{self.query}"), self.label]))

    @property
    def is_full_export(self) -> bool:
        return self.route.endswith((".csv", ".yaml"))


def every_route(resolver: URLResolver | None = None, prefix: str = "/") -> Iterator[str]:
    for entry in (resolver or get_resolver()).url_patterns:
        route = prefix + re.sub(r"<\w+:", "<", str(entry.pattern))
        if isinstance(entry, URLResolver):
            yield from every_route(entry, route)
        elif route != f"{API}/":  # django-ninja's root, which is only a name to reverse
            yield route


def every_call(closed_url: str) -> Iterator[Call]:
    examples, subjects = _examples(closed_url), _subjects()
    for route in dict.fromkeys(every_route()):
        path = route.replace("<incident>", subjects["incident|acknowledge|take-back|note|/silence/"])
        if "<" in path:
            subject = next(value for pattern, value in subjects.items() if re.search(pattern, route.partition("<")[0]))
            path = re.sub(r"<\w+>", subject, path)
        for method in LEAST_ROLES[route]:
            for call in examples.get(f"{method} {route}", [Call()]):
                yield replace(call, method=method, route=route, path=call.path or path)


def _subjects() -> dict[str, str]:
    """Return the name or id to put in a route, by a pattern for the part of the route before it."""
    return {
        "incident|acknowledge|take-back|note|/silence/": str(
            Incident.objects.filter(resolved_at=None, rule="endpoint-down").latest("pk").pk
        ),
        "silence": str(Silence.objects.latest("pk").pk),
        "changes": str(Change.objects.latest("pk").pk),
        "window": "weekly",
        "discovery": "agents",
        "restore-endpoint|retired-endpoints": "retired",
        "rule": "stuck-queue",
        "manual": "runbook",
        "receiver": "ops",
        "benchmarks": str(Run.objects.earliest("pk").pk),
        "users": "on-call",
        "tokens": str(Token.objects.get(name="seeding").pk),
        "discoveries|watch-engine": str(Engine.objects.filter(replicas=None).latest("pk").pk),
        "node|takeover|gpus|readings": node_name(0),
        "endpoint|deploy|demand|right-sizing|imported|backfill|accept-loss": endpoint_name(0),
    }


def _examples(closed_url: str) -> dict[str, list[Call]]:
    """Return the requests to make of the routes that need a query or a body, or that cost more with one."""
    node, endpoint, deployment = node_name(0), endpoint_name(0), deployment_of(1)
    before, after = Run.objects.order_by("pk").values_list("pk", flat=True)[:2]
    engine = Engine.objects.filter(node=Node.objects.get(name=node)).latest("pk")
    launch = {"model": deployment.startup.config_json, "launch": "--tensor-parallel-size 2 --max-model-len 32k"}
    new_endpoint = {"name": "added", "url": closed_url}
    sweep = samples.file_of(samples.sweep(timezone.now() - timedelta(days=50)))
    added = [{"name": f"added-{n}", "url": f"{closed_url}/{n}"} for n in range(_added_count())]
    points = [{"time": timezone.now().timestamp() - 86400 * 90 - 600 * step, "waiting": 1} for step in range(1000)]
    past = {"step_seconds": 600, "times": sorted(int(point["time"]) for point in points)}
    ttft = {"bounds": [0.1, 0.5], "counts": [[50] * len(points), 9, 1], "sum": 6}
    replica = Endpoint.objects.get(name=endpoint).replicas.latest("pk").key
    password = {"current": PASSWORD, "new": f"{PASSWORD} again"}
    window = {"name": "nightly", "node": node, "start": "03:00", "duration": "1h"}

    def queries(*texts: str) -> list[Call]:
        return [Call(text) for text in texts]

    def form(page: str, **fields: object) -> list[Call]:
        return [Call(body=fields, form_page=page)]

    ranges, what_if = queries("range=1h", "range=30d"), queries("", f"node={node}&growth=2")
    reads = {
        "/": queries("", "colour=temperature"),
        "/search": queries("q=sim"),
        "/incidents": queries("", "state=resolved"),
        "/what-if": what_if,
        "/ledger": queries(f"of=engine:{engine.node_id}:{engine.slot}"),
        "/restart-check": queries("", "version=0.23.0"),
        "/compatibility": queries("", "vllm=0.32.0&cuda=13.0"),
        "/placement": queries("", f"endpoint={endpoint_name(1)}"),
        "/cost": queries("range=1d", "range=30d"),
        "/benchmarks/compare": queries(f"before={before}&after={after}"),
        f"{API}/search": queries("q=sim"),
        f"{API}/explain": queries(*(f"endpoint={endpoint_name(1)}&range={span}" for span in ("15m", "6h", "14d"))),
        f"{API}/uptime": ranges,
        f"{API}/slos": queries("range=1h", "range=30d"),
        f"{API}/fleet/history": ranges,
        f"{API}/history.csv": queries(f"node={node}&range=1d"),
        f"{API}/history/nodes/<name>": ranges,
        f"{API}/history/endpoints/<name>": ranges,
        f"{API}/incident-marks": ranges,
        f"{API}/forecast.csv": queries(f"endpoint={endpoint}"),
        f"{API}/what-if": what_if,
        f"{API}/what-if.csv": what_if,
        f"{API}/placement": queries(f"endpoint={endpoint_name(1)}"),
        f"{API}/placement.csv": queries(f"endpoint={endpoint_name(1)}"),
        f"{API}/cost": queries("range=1d", "range=30d"),
        f"{API}/cost.csv": queries("range=30d"),
        f"{API}/benchmarks/compare": queries(f"before={before}&after={after}"),
        f"{API}/compatibility": queries("vllm=0.32.0&cuda=13.0"),
        f"{API}/restart-check": queries("", "version=0.23.0"),
    }
    bodies = {
        f"POST {API}/enrol": {"name": "enrolled", "claim": "a-simulated-claim"},
        f"POST {API}/nodes": {"name": "exported", "dcgm": f"{closed_url}/other"},
        f"POST {API}/endpoints": new_endpoint,
        f"PUT {API}/endpoints/<name>": new_endpoint | {"name": endpoint},
        f"POST {API}/changes": {"endpoint": endpoint, "summary": "Release 42"},
        f"POST {API}/connection-tests": new_endpoint,
        f"POST {API}/backfills/<name>": {"selector": 'job="chat"', "days": 1},
        f"POST {API}/imported-history/<name>": {"points": points},
        f"POST {API}/imported-traffic/<name>": past | {"replicas": {replica: {"histograms": {"ttft": ttft}}}},
        f"POST {API}/imported-readings/<name>": past | {"host": {"memory_available_bytes": 2**34}},
        f"POST {API}/incidents/<id>/notes": {"text": "Restarted it."},
        f"POST {API}/discovery-rules": {"agents": {"labels": {"tier": "added"}}},
        f"PUT {API}/discovery-rules/<name>": {"agents": {"labels": {"tier": "changed"}}},
        f"POST {API}/receivers": {"name": "added", "webhook": closed_url},
        f"POST {API}/silences": {"endpoint": endpoint, "duration": "1h"},
        f"POST {API}/maintenance-windows": window,
        f"PUT {API}/rules/<name>": {"pending": "1m"},
        f"PUT {API}/alert-settings": {"pending": "1m"},
        f"POST {API}/placement": launch,
        f"POST {API}/placement.csv": launch,
        f"PUT {API}/prices": {"rates": [{"per_hour": 2}]},
        f"POST {API}/benchmarks": {"endpoint": endpoint_name(1), "num_prompts": 10},
        f"POST {API}/diagnose": LOG.encode(),
        f"POST {API}/fit": launch | {"node": node_name(0)},
        f"POST {API}/memory": STARTUP,
        f"POST {API}/me/password": password,
        f"POST {API}/users": {"name": "added", "role": "viewer"},
        f"PATCH {API}/users/<name>": {"role": "viewer"},
        f"POST {API}/tokens": {"name": "added", "role": "viewer"},
        "POST /login": {"username": "admin", "password": PASSWORD},
        "POST /add-note/<id>": {"note": "Restarted it."},
        "POST /backfill/<name>": {"days": 1},
        "POST /mark-deploy/<name>": {"summary": "Release 42"},
        "POST /silence/<id>": {"duration": "1h"},
        "POST /add-silence": {"endpoint": endpoint, "duration": "1h"},
        "POST /add-window": {f"window-{name}": value for name, value in window.items()},
        "POST /diagnose": {"log": LOG},
        "POST /fit": launch | {"node": node_name(0)},
        "POST /memory": STARTUP,
        "POST /compatibility": {"vllm": "0.32.0"},
        "POST /placement": launch,
        "POST /add-exporter": {"name": "exported", "dcgm": f"{closed_url}/other"},
        "POST /account": password | {"again": password["new"]},
        "POST /users": {"name": "added", "role": "viewer"},
        "POST /users/<name>/change": {"role": "viewer"},
        "POST /tokens": {"name": "added", "role": "viewer"},
    }
    others = {
        f"POST {API}/reports": [Call(body={}, status=400, label="(refused; the load scenarios measure real ones)")],
        f"POST {API}/fleet.yaml": [
            Call(body=export_fleet().encode(), label="(unchanged)"),
            Call(body=json.dumps({"endpoints": added}).encode(), label="(ten times as many endpoints, all new)"),
        ],
        f"PUT {API}/nodes/<name>": [Call(body={"dcgm": closed_url, "interval": "20s"}, path=f"{API}/nodes/scraped")],
        f"POST {API}/benchmarks/upload": [Call(f"endpoint={endpoint}", sweep)],
        f"POST {API}/accept-loss/<name>": [Call(status=400, label="(refused: nothing is lost)")],
        f"POST {API}/test-exporter": [Call(body={"dcgm": closed_url}, status=400)],
        f"POST {API}/node-keys/<name>/approve": [Call(body={"takeover": "0" * 64}, status=409)],
        "POST /tune-rule/<name>": form("/tune-rule/stuck-queue"),
        "POST /alert-settings": form("/rules"),
        "POST /receivers": form("/receivers", name="added", webhook=closed_url),
        "POST /receivers/<name>": form("/receivers/ops"),
        "POST /add-discovery-rule": form("/add-discovery-rule", kubernetes__api_url=closed_url),
        "POST /edit-discovery-rule/<name>": form("/edit-discovery-rule/agents"),
        "POST /cost/prices": form("/cost/prices"),
        "POST /add-endpoint": form("/add-endpoint", **new_endpoint),
        "POST /edit-endpoint/<name>": form(f"/edit-endpoint/{endpoint}"),
        "POST /benchmarks/new": [Call(f"endpoint={endpoint}", form_page=f"/benchmarks/new?endpoint={endpoint}")],
        "POST /import-history": [Call(body={"endpoint": endpoint, "file": json.dumps(points).encode()})],
        "POST /benchmarks/upload": [Call(body={"endpoint": endpoint, "file": sweep})],
    }
    return (
        {f"GET {route}": calls for route, calls in reads.items()}
        | {name: [Call(body=body)] for name, body in bodies.items()}
        | others
    )


def _added_count() -> int:
    return _APPLIED_PER_ENDPOINT * Endpoint.objects.count()
