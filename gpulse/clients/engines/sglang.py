"""The adapter for SGLang.

SGLang's `/health` generates a token, so that route is called only when the scheduler seems hung.
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass

from gpulse.clients.engines.base import EngineAdapter
from gpulse.clients.engines.fetcher import MODELS_PATH, RouteFetcher
from gpulse.clients.engines.litellm import LiteLlm
from gpulse.clients.http import Fault, RequestFailed, Response, one_line
from gpulse.clients.metrics import Metrics, SchedulerMetrics, samples_named

# Several ranks of one scheduler may each export these metrics, so the values must not simply be summed.
_SCHEDULER_FIELDS = {
    "num_queue_reqs": "waiting",
    "num_running_reqs": "running",
    "token_usage": "kv_usage",
    "num_retracted_requests_total": "preemptions",
    "realtime_tokens_total": "activity",
}
_SERVER_FIELDS = {
    "prompt_tokens_total": "prompt_tokens",
    "generation_tokens_total": "generation_tokens",
    "num_requests_total": "completed",
    "time_to_first_token_seconds_sum": "ttft_seconds_sum",
    "time_to_first_token_seconds_count": "ttft_count",
    "inter_token_latency_seconds_sum": "itl_seconds_sum",
    "inter_token_latency_seconds_count": "itl_count",
    "e2e_request_latency_seconds_sum": "request_seconds_sum",
    "e2e_request_latency_seconds_count": "request_count",
}
_PREFIXES = ("sglang:", "sglang_")
_WANTED = frozenset(prefix + name for prefix in _PREFIXES for name in (*_SCHEDULER_FIELDS, *_SERVER_FIELDS))


@dataclass(frozen=True)
class _ServerInfo:
    """The fields that are kept from `/server_info`. The full response also contains the server's API keys."""

    version: str | None = None
    fraction: float | None = None
    kv_tokens: int | None = None
    kv_size_is_explicit: bool = False


class SgLang(EngineAdapter):
    name = "sglang"
    self_hosted = True
    health_path = MODELS_PATH
    # SGLang splits a long prompt into short batches, so a timeout that lasts is not caused by load.
    may_time_out_under_load = False

    async def detect(self, fetcher: RouteFetcher) -> bool:
        if parse_loads(await fetcher.metrics_page()):
            return True
        if not await fetcher.is_owned_by("sglang"):
            return False
        return await _info(fetcher) != _ServerInfo() or await _has_scheduler_timed_out(fetcher)

    async def version(self, fetcher: RouteFetcher) -> str | None:
        return (await _info(fetcher)).version

    async def metrics(self, fetcher: RouteFetcher) -> Metrics | None:
        page, info = await asyncio.gather(fetcher.metrics_page(), _info(fetcher))
        loads = parse_loads(page)
        if not loads and info.fraction is None:
            return None
        return Metrics(
            loads=loads,
            memory_utilization=info.fraction,
            kv_size_is_explicit=info.kv_size_is_explicit,
            kv_tokens=info.kv_tokens,
        )

    async def has_timed_out(self, fetcher: RouteFetcher) -> bool:
        if not await _has_scheduler_timed_out(fetcher) or await LiteLlm().detect(fetcher):
            return False
        return await fetcher.get_ok("/health") is None


async def _server_info(fetcher: RouteFetcher) -> Response | RequestFailed:
    """Fetch `/server_info`, which times out if the scheduler has hung.

    The scheduler serves this route between batches, whereas the model list still responds during a hang.
    """
    response = await fetcher.get("/server_info")
    return (
        await fetcher.get("/get_server_info") if isinstance(response, Response) and response.status == 404 else response
    )


async def _has_scheduler_timed_out(fetcher: RouteFetcher) -> bool:
    result = await _server_info(fetcher)
    return isinstance(result, RequestFailed) and result.fault == Fault.TIMEOUT


async def _info(fetcher: RouteFetcher) -> _ServerInfo:
    response = await _server_info(fetcher)
    fields = response.json_object() if isinstance(response, Response) and response.ok else {}
    version, fraction, tokens = map(fields.get, ("version", "mem_fraction_static", "max_total_num_tokens"))
    return _ServerInfo(
        version=one_line(version, 60) if isinstance(version, str) else None,
        fraction=fraction if isinstance(fraction, float) and 0 < fraction <= 1 else None,
        kv_tokens=tokens if isinstance(tokens, int) and 0 < tokens < 2**53 else None,
        kv_size_is_explicit=isinstance(fields.get("max_total_tokens"), int),
    )


def parse_loads(page: str) -> dict[str, SchedulerMetrics]:
    """Return the metrics of each data-parallel rank. Server-wide counters are added to the first rank."""
    server: dict[str, float] = defaultdict(float)
    ranks: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for sample in samples_named(page, _WANTED):
        name = sample.name[len(_PREFIXES[0]) :]
        if name in _SERVER_FIELDS:
            server[_SERVER_FIELDS[name]] += sample.value
        # The series with an empty `priority` label is the total over all priorities.
        elif not sample.labels.get("priority"):
            values, field = ranks[one_line(sample.labels.get("dp_rank", "0"), 20)], _SCHEDULER_FIELDS[name]
            values[field] = values[field] + sample.value if field == "activity" else max(values[field], sample.value)
    # The token counter rises only when a request ends, so a long request would look like a hang. The histogram counts
    # rise with every token.
    if "itl_count" in server:
        streamed = server["itl_count"] + server.get("ttft_count", 0)
        server["generation_tokens"] = max(server["generation_tokens"], streamed)
    if not any("activity" in values for values in ranks.values()):  # older releases show no progress per rank
        merged = _merged(list(ranks.values())) | server
        return {"0": SchedulerMetrics.model_validate(merged)} if merged else {}
    ranks[min(ranks)].update(server)
    # A rank exports no activity counter until its first token, so a missing counter is 0.
    return {rank: SchedulerMetrics.model_validate({"activity": 0, **values}) for rank, values in ranks.items()}


def _merged(ranks: list[dict[str, float]]) -> dict[str, float]:
    found = {field: [values[field] for values in ranks if field in values] for field in _SCHEDULER_FIELDS.values()}
    return {field: max(each) if field == "kv_usage" else sum(each) for field, each in found.items() if each}
