"""Checks the public URL, and runs the "Test connection" button's test on each endpoint. No tokens are generated."""

import asyncio
from collections.abc import Iterator
from urllib.parse import urlsplit

from cryptography.fernet import InvalidToken
from django.db.models import Q

from endpoints.credentials import Credentials
from endpoints.models import Endpoint
from endpoints.spec import EndpointSpec
from fleet.models import Node
from gpulse.agent.doctor.network import check_reachable
from gpulse.agent.doctor.results import DEADLINE_SECONDS, CheckResult, ok, problem, warning
from gpulse.clients.addresses import is_loopback
from probes.connection_test import try_connection

_MAX_CONCURRENT_TESTS = 100
_TEST_TIMEOUT_SECONDS = 15
_TOTAL_TIMEOUT_SECONDS = DEADLINE_SECONDS - 5
_FIX = "Check the engine, its URL and key, and the firewall. If only its node can reach it, use --probe-engines."


def check_public_url(url: str, served_url: str = "") -> Iterator[CheckResult]:
    if not url:
        fix = "Set GPULSE_PUBLIC_URL to the URL that people use. It is needed behind a proxy."
        if served_url:
            yield ok("public URL", f"none is set, so alerts link to {served_url}, where gpulse listens")
        else:
            yield warning("public URL", "none is set, so alerts have no link that works on another machine", fix)
        return
    line, _ = check_reachable("public URL", url)
    if line.fix is None and is_loopback(urlsplit(url).hostname or ""):
        fix = "Set GPULSE_PUBLIC_URL to a name that other machines know."
        line = warning(line.check, f"{url} responds, but only on this machine", fix)
    yield line


def check_endpoints() -> Iterator[CheckResult]:
    relay_nodes = list(Node.objects.filter(relays_probes=True).values_list("name", flat=True))
    on_relay_nodes = Q(replicas__node_name__in=relay_nodes) | Q(replicas__engines__node__name__in=relay_nodes)
    relayed = set(Endpoint.objects.filter(on_relay_nodes).values_list("pk", flat=True))
    targets = []
    for row in Endpoint.objects.all():
        if row.pk in relayed and not row.spec.platform:
            yield ok(f"endpoint {row.name}", "not tested, since its node's agent probes it")
            continue
        try:
            targets.append((row.spec, row.credentials))
        except InvalidToken:
            yield problem(f"endpoint {row.name}", "its credentials cannot be read", "Set the right secret key.")
    # `asyncio.run` would wait at the end for DNS lookups that hang.
    loop = asyncio.new_event_loop()
    try:
        yield from loop.run_until_complete(_test_endpoints(targets))
    finally:
        loop.close()


async def _test_endpoints(targets: list[tuple[EndpointSpec, Credentials]]) -> list[CheckResult]:
    slots = asyncio.Semaphore(_MAX_CONCURRENT_TESTS)
    last_start = asyncio.get_running_loop().time() + _TOTAL_TIMEOUT_SECONDS - _TEST_TIMEOUT_SECONDS

    async def test_in_slot(spec: EndpointSpec, credentials: Credentials) -> list[CheckResult]:
        async with slots:
            if asyncio.get_running_loop().time() > last_start:
                return [warning(f"endpoint {spec.name}", "not tested, for lack of time", "Test it from its own page.")]
            return await _test_endpoint(spec, credentials)

    return [line for lines in await asyncio.gather(*(test_in_slot(*target) for target in targets)) for line in lines]


async def _test_endpoint(spec: EndpointSpec, credentials: Credentials) -> list[CheckResult]:
    check = f"endpoint {spec.name}"
    try:
        attempts = await asyncio.wait_for(try_connection(spec, credentials), _TEST_TIMEOUT_SECONDS)
    except TimeoutError:
        return [problem(check, f"no response within {_TEST_TIMEOUT_SECONDS} s", _FIX)]
    lines = []
    for number, attempt in enumerate(attempts):
        detail = f"{attempt.target}: {attempt.detail}"
        is_platform = spec.platform is not None and number == 0
        fix = (
            "Check the platform's URL, the token's permissions and the names in the endpoint's settings."
            if is_platform
            else _FIX
        )
        lines.append(problem(check, detail, fix) if attempt.ok is False else ok(check, detail))
    return lines
