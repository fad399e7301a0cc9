"""NVIDIA NIM. Its metrics are vLLM's, which some releases give without their prefix."""

from gpulse.clients.engines.base import EngineAdapter, Health
from gpulse.clients.engines.fetcher import RouteFetcher
from gpulse.clients.engines.vllm import parse_metrics
from gpulse.clients.http import Response
from gpulse.clients.metrics import Metrics


class Nim(EngineAdapter):
    name = "nim"
    self_hosted = True
    health_path = "/v1/health/ready"

    async def detect(self, survey: RouteFetcher) -> bool:
        if not await survey.page("/v1/health/live") and not await survey.page(self.health_path):
            return False
        return bool(await self.version(survey) or await self.metrics(survey))

    async def version(self, survey: RouteFetcher) -> str | None:
        return await survey.version("/v1/version", "release")

    async def metrics(self, survey: RouteFetcher) -> Metrics | None:
        page = await survey.metrics_page("/v1/metrics")
        return parse_metrics(page) or parse_metrics(page, prefixes=("",))

    async def explain(self, survey: RouteFetcher, answer: Response) -> tuple[Health, str] | None:
        if answer.status == 503 and await survey.page("/v1/health/live"):
            return Health.LOADING, "it is alive, and not ready yet"
        return None
