"""The passive check of one server: what it is, whether it answers, and its metrics. It generates nothing."""

import asyncio
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

from pydantic import BaseModel

from gpulse.clients.access import NO_ACCESS, Access
from gpulse.clients.engines import ADAPTERS, FALLBACKS
from gpulse.clients.engines.base import EngineAdapter
from gpulse.clients.engines.base import Health as Health
from gpulse.clients.engines.fetcher import MODELS_PATH, RouteFetcher
from gpulse.clients.engines.litellm import LiteLlm
from gpulse.clients.engines.metrics_url import resolve_metrics_url
from gpulse.clients.engines.plain import PlainHttp
from gpulse.clients.engines.trtllm import TrtllmServe
from gpulse.clients.http import Client, Fault, RequestFailed, Response, one_line
from gpulse.clients.limits import LimitExceeded
from gpulse.clients.metrics import Metrics

_MAX_MODELS = 20
# A quick health route leaves its connection to the metrics. A slow one does not hold them up.
_HEAD_START_SECONDS = 0.25


class ServerIdentity(BaseModel):
    engine: str
    version: str | None = None
    models: list[str] = []
    loads_on_demand: bool = False

    @property
    def is_free_to_probe(self) -> bool:
        """Whether `probe: auto` may ask it for tokens."""
        return self.engine in ADAPTERS and ADAPTERS[self.engine].self_hosted and not self.loads_on_demand


class HealthCheck(BaseModel):
    health: Health
    detail: str = ""
    fault: Fault | None = None
    identity: ServerIdentity | None = None  # set only when this check looked for it, and found it
    metrics: Metrics | None = None
    is_silent: bool = False  # it took our connection and left us waiting, as this engine does when it is only busy
    response_ms: float | None = None  # of its health route
    addresses: list[str] = []


async def check_server(
    url: str,
    *,
    access: Access = NO_ACCESS,
    engine: str | None = None,
    health_path: str | None = None,
    metrics_url: str | None = None,
    known: ServerIdentity | None = None,
    identify: bool = True,
    deadline_seconds: float,
) -> HealthCheck:
    """`engine` is what the user says it is; `known` is what an earlier check found. The deadline is per request."""
    async with AsyncExitStack() as stack:
        client, metrics_at = await stack.enter_async_context(Client(access)), None
        if metrics_url:
            address = resolve_metrics_url(url, metrics_url)
            is_downgrade = url.startswith("https:") and not address.startswith("https:")
            metrics_at = (
                await stack.enter_async_context(Client(access.without_keys() if is_downgrade else access)),
                address,
            )
        survey, identity = RouteFetcher(client, url, deadline_seconds, metrics_at), None
        if identify or known is None:
            first = await survey.get(MODELS_PATH)
            if isinstance(first, Response):
                identity = await _identify(survey, engine, known, health_path)
            elif engine == PlainHttp.name:
                identity = ServerIdentity(engine=engine)
            elif known is None or first.fault != Fault.TIMEOUT:
                return _check_from_response(MODELS_PATH, first).model_copy(update={"addresses": client.addresses})
        current = identity or known
        check = await _check(survey, ADAPTERS.get(current.engine) if current else None, health_path)
        check.is_silent = check.is_silent and client.has_connected
        check.identity, check.addresses = identity, client.addresses
        check.detail = check.detail or survey.refusal
        return check


async def _check(survey: RouteFetcher, adapter: EngineAdapter | None, health_path: str | None) -> HealthCheck:
    if adapter is None:
        path = health_path or MODELS_PATH
        return _check_from_response(path, await survey.get(path))
    if isinstance(adapter, LiteLlm) and urlsplit(health_path or "").path.rstrip("/") == "/health":
        health_path = None
    path = health_path or adapter.health_path
    async with asyncio.TaskGroup() as requests:
        health = requests.create_task(survey.get(path))
        await asyncio.wait([health], timeout=_HEAD_START_SECONDS)
        metrics = await _metrics(survey, adapter)
    result = health.result()
    check = _check_from_response(path or "its address", result)
    if isinstance(result, Response) and (meaning := await adapter.explain(survey, result)):
        check.health, check.detail = meaning
    if metrics and check.health in (Health.UNCLEAR, Health.UNREACHABLE, Health.OFFLINE):
        check = HealthCheck(health=Health.OK)
    check.metrics = metrics
    if metrics is None and (check.health == Health.OK or check.fault == Fault.TIMEOUT):
        check.is_silent = await adapter.is_silent(survey)
    return check


async def _metrics(survey: RouteFetcher, adapter: EngineAdapter) -> Metrics | None:
    try:
        return await adapter.metrics(survey)
    except LimitExceeded as error:
        survey.refuse("its metrics page", error)
        return None


async def _identify(
    survey: RouteFetcher, engine: str | None, known: ServerIdentity | None, health_path: str | None
) -> ServerIdentity | None:
    before = ADAPTERS.get(known.engine) if known else None
    detected = await _detect(survey, before, engine)
    # A server that is too busy or too ill to show what it is has not become something vaguer.
    is_vaguer = detected in FALLBACKS and (isinstance(detected, PlainHttp) or not survey.is_complete)
    if before and is_vaguer and not isinstance(before, PlainHttp):
        detected = None
    # The user's word wins, except that LiteLLM taken for an engine would cost them money.
    adapter = ADAPTERS[engine] if engine and not isinstance(detected, LiteLlm) else detected
    if adapter is None and before is None and health_path:
        adapter = ADAPTERS[PlainHttp.name]
    if adapter is None:
        return None
    earlier = known if known and known.engine == adapter.name else ServerIdentity(engine=adapter.name)
    names = dict.fromkeys(one_line(name) for name in await adapter.models(survey) if name and isinstance(name, str))
    on_demand = await (detected or adapter).loads_on_demand(survey)
    return ServerIdentity(
        engine=adapter.name,
        version=await adapter.version(survey) or earlier.version,
        models=list(names)[:_MAX_MODELS] or earlier.models,
        loads_on_demand=on_demand or (earlier.loads_on_demand and not names),
    )


async def _detect(survey: RouteFetcher, before: EngineAdapter | None, engine: str | None) -> EngineAdapter | None:
    """What it was is tried first, so that its log does not fill with the other engines' routes."""
    candidates = [*([before] if before and before not in FALLBACKS else []), *ADAPTERS.values()]
    if engine == TrtllmServe.name:  # the other adapters would drain its `/metrics`
        candidates = [ADAPTERS[LiteLlm.name]]
    for adapter in candidates:
        try:
            if await adapter.detect(survey):
                return adapter
        except LimitExceeded as error:
            survey.refuse("its metrics page", error)
    return None


def _check_from_response(path: str, result: Response | RequestFailed) -> HealthCheck:
    if isinstance(result, RequestFailed):
        if result.fault == Fault.OFFLINE:
            return HealthCheck(health=Health.OFFLINE, fault=result.fault, detail=result.detail)
        # These two say nothing about the server: we chose not to hear it.
        health = Health.UNCLEAR if result.fault in (Fault.OFF_LIMITS, Fault.TOO_LARGE) else Health.UNREACHABLE
        return HealthCheck(health=health, fault=result.fault, detail=f"{path}: {result.detail}")
    if result.ok:
        return HealthCheck(health=Health.OK, response_ms=round(1000 * result.seconds, 2))
    detail = f"{path} answered {result.status}"
    if result.status in (401, 403):
        detail += ": set or correct api_key"
    elif result.status in (404, 405):
        detail += ": check the address, or set health_path"
    elif 300 <= result.status < 400:
        detail += ", and redirects are not followed: use the final address"
    return HealthCheck(health=Health.FAILING if result.status >= 500 else Health.UNCLEAR, detail=detail)
