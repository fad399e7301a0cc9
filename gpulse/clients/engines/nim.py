"""The adapter for NVIDIA NIM. NIM exports vLLM's metrics, in some releases without the `vllm:` prefix."""

from gpulse.clients.engines.base import EngineAdapter, Health
from gpulse.clients.engines.fetcher import RouteFetcher
from gpulse.clients.engines.vllm import parse_metrics
from gpulse.clients.http import Response
from gpulse.clients.metrics import Metrics


class Nim(EngineAdapter):
    name = "nim"
    self_hosted = True
    health_path = "/v1/health/ready"

    async def detect(self, fetcher: RouteFetcher) -> bool:
        if not await fetcher.get_ok("/v1/health/live") and not await fetcher.get_ok(self.health_path):
            return False
        return bool(await self.version(fetcher) or await self.metrics(fetcher))

    async def version(self, fetcher: RouteFetcher) -> str | None:
        return await fetcher.version("/v1/version", "release")

    async def metrics(self, fetcher: RouteFetcher) -> Metrics | None:
        page = await fetcher.metrics_page("/v1/metrics")
        return parse_metrics(page) or parse_metrics(page, prefixes=("",))

    async def interpret_health(self, fetcher: RouteFetcher, response: Response) -> tuple[Health, str] | None:
        if response.status == 503 and await fetcher.get_ok("/v1/health/live"):
            return Health.LOADING, "it is alive, and not ready yet"
        return None
