"""The view. It reads only the fleet's current rows and the figures that jobs have stored."""

from django.http import HttpRequest, HttpResponse
from django.middleware.gzip import re_accepts_gzip
from django.utils import timezone
from django.utils.cache import patch_vary_headers
from isal import igzip

from endpoints.snapshot_loader import load_snapshot
from gpulse.core import heartbeats
from gpulse.dashboard.views.metrics.endpoints import endpoint_metrics
from gpulse.dashboard.views.metrics.gpus import gpu_metrics, node_metrics
from gpulse.dashboard.views.metrics.own_health import own_metrics

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def metrics(request: HttpRequest) -> HttpResponse:
    now, evaluated_at = timezone.now(), heartbeats.last_beat(heartbeats.EVALUATION)
    snapshot, is_evaluating = load_snapshot(now), heartbeats.is_recent(evaluated_at, now)
    families = [
        *node_metrics(snapshot),
        *endpoint_metrics(snapshot, is_evaluating=is_evaluating),
        *own_metrics(now, evaluated_at),
        *gpu_metrics(snapshot, is_evaluating=is_evaluating),
    ]
    page = b"".join([text.encode(errors="replace") for text in families])
    if re_accepts_gzip.search(request.headers.get("Accept-Encoding", "")):
        # The middleware's zlib takes several times as long over a large fleet's megabytes.
        response = HttpResponse(igzip.compress(page, 1), _CONTENT_TYPE, headers={"Content-Encoding": "gzip"})
    else:
        response = HttpResponse(page, _CONTENT_TYPE)
    patch_vary_headers(response, ["Accept-Encoding"])
    return response
