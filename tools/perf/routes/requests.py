"""Makes each request in this process, through all of Django's middleware, and measures it."""

import cProfile
import gc
import json
import pstats
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from django.contrib.auth.models import User
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection, transaction
from django.test import Client
from django.urls import get_resolver

from endpoints.models import Replica
from fleet.models import Node
from gpulse.core.auth.principals import create_token
from gpulse.core.db.row_version import new_row_version
from gpulse.core.models import Role
from gpulse.core.runtime.interpreter import tune_for_server
from tests.dashboard.least_roles import LEAST_ROLES
from tests.support.html_forms import form_in
from tools.perf.load import usage
from tools.perf.routes.calls import API, Call, every_call
from tools.perf.routes.clock import hold_clock, memory_mb
from tools.perf.routes.cost import Cost

_PACKAGES = ("gpulse", "fleet", "endpoints", "probes")


def measure_requests(
    now: datetime, closed_url: str, only: str, postgres_pid: int | None, profile: bool = False
) -> list[Cost]:
    hold_clock(lambda: now)
    get_resolver().check()  # a server, too, imports every view and then tunes the interpreter
    tune_for_server()
    calls = [call for call in every_call(closed_url) if re.search(only, call.name)]
    _signed_in_client().get("/")

    def cpu_seconds() -> float:
        return time.process_time() + (usage.cpu_seconds(postgres_pid) if postgres_pid else 0)

    return [_measure(call, cpu_seconds, profile) for call in calls]


def _measure(call: Call, cpu_seconds: Callable[[], float], profile: bool) -> Cost:
    """Make the request as the first of its kind since every node reported, and then again at once."""
    with _prepared(call) as send:
        _make_caches_stale()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        rss_mb, began = memory_mb("VmRSS"), cpu_seconds()
        with cProfile.Profile(time.process_time) if profile else nullcontext() as profiler:
            status, size = send()
        first, peak_mb = cpu_seconds() - began, memory_mb("VmHWM") - rss_mb
    if profiler:
        pstats.Stats(profiler, stream=sys.stderr).sort_stats("cumulative").print_stats(70)
    with _prepared(call) as send:
        began = cpu_seconds()
        send()
        again = cpu_seconds() - began
    is_expected = status == call.status if call.status else status < 400
    return Cost(call.name, first, again, peak_mb, size, call.is_full_export, "" if is_expected else f"status {status}")


@contextmanager
def _prepared(call: Call) -> Iterator[Callable[[], tuple[int, int]]]:
    """Yield a function that makes the request, and returns the status and bytes. Its writes are rolled back."""
    with nullcontext() if call.method == "GET" else transaction.atomic():
        client, url = _signed_in_client(), call.path + (call.query and f"?{call.query}")
        if call.method == "POST" and not call.path.startswith(API):
            fields = _form_fields(client, call) | {
                name: SimpleUploadedFile("upload", value) if isinstance(value, bytes) else value
                for name, value in (call.body or {}).items()
            }
            request = partial(client.post, url, fields)
        else:
            body = call.body if isinstance(call.body, bytes) else json.dumps(call.body) if call.body is not None else ""
            kind = "application/octet-stream" if isinstance(call.body, bytes) else "application/json"
            request = partial(client.generic, call.method, url, body, kind)

        headers = {"Accept-Encoding": "gzip"}
        if LEAST_ROLES[call.route][call.method] == "agent":
            headers["Authorization"] = f"Bearer {create_token('enrolment', Role.AGENT)}"

        def send() -> tuple[int, int]:
            response = request(headers=headers)
            return response.status_code, len(response.getvalue())

        yield send
        if connection.in_atomic_block:
            transaction.set_rollback(True)


def _form_fields(client: Client, call: Call) -> dict[str, Any]:
    if not call.form_page:
        return {}
    is_sent_to_itself = call.form_page.startswith(call.path)
    return form_in(client.get(call.form_page), None if is_sent_to_itself else call.path).values


def _signed_in_client() -> Client:
    client = Client(raise_request_exception=False)
    client.force_login(User.objects.get(username="admin"))
    return client


def _make_caches_stale() -> None:
    """Give every node and replica a new row version, as ten seconds of reports do, and empty gpulse's memo caches."""
    for model in (Node, Replica):
        model.objects.update(row_version=new_row_version())
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _PACKAGES:
            for value in list(vars(module).values()):
                if hasattr(type(value), "cache_clear"):
                    value.cache_clear()
    gc.collect()
