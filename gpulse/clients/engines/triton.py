"""The adapter for Triton Inference Server. Its metrics are on a separate port, which `metrics_url` must name."""

from collections import defaultdict

from gpulse.clients.engines.base import EngineAdapter, Health
from gpulse.clients.engines.fetcher import RouteFetcher
from gpulse.clients.http import Response, one_line
from gpulse.clients.metrics import Metrics, SchedulerMetrics, samples_named

# Maps a metric's name to its SchedulerMetrics field, and to the factor that converts to that field's unit.
_FIELDS = {
    "nv_inference_pending_request_count": ("waiting", 1),
    "nv_inference_request_success": ("completed", 1),
    "nv_inference_request_success_total": ("completed", 1),  # some metrics proxies add `_total` to a counter's name
    "nv_inference_request_failure": ("failed", 1),
    "nv_inference_request_failure_total": ("failed", 1),
    "nv_inference_request_duration_us": ("request_seconds_sum", 1e-6),
    "nv_inference_request_duration_us_total": ("request_seconds_sum", 1e-6),
    "nv_inference_first_response_histogram_ms_sum": ("ttft_seconds_sum", 1e-3),
    "nv_inference_first_response_histogram_ms_count": ("ttft_count", 1),
    # Metrics of Triton's vLLM backend:
    "vllm:prompt_tokens_total": ("prompt_tokens", 1),
    "vllm:generation_tokens_total": ("generation_tokens", 1),
    "vllm:time_per_output_token_seconds_sum": ("itl_seconds_sum", 1),
    "vllm:time_per_output_token_seconds_count": ("itl_count", 1),
}
_MAX_MODELS = 200


class Triton(EngineAdapter):
    name = "triton"
    self_hosted = False  # no single probe request works for every Triton model
    health_path = "/v2/health/ready"
    metrics_path: str | None = None

    async def detect(self, fetcher: RouteFetcher) -> bool:
        return (await fetcher.json_object("/v2")).get("name") == self.name

    async def version(self, fetcher: RouteFetcher) -> str | None:
        return await fetcher.version("/v2")

    async def models(self, fetcher: RouteFetcher) -> list[object]:
        return [model.get("name") for model in await fetcher.json_list("/v2/models/stats", "model_stats") or []]

    async def metrics(self, fetcher: RouteFetcher) -> Metrics | None:
        # Each model has a scheduler of its own.
        models: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for sample in samples_named(await fetcher.metrics_page(self.metrics_path), _FIELDS):
            field, factor = _FIELDS[sample.name]
            factor *= sample.labels.get("reason") != "CANCELED"
            models[one_line(sample.labels.get("model", "0"), 100)][field] += factor * sample.value
        loads = {
            name: SchedulerMetrics.model_validate({**values, "request_count": values.get("completed")})
            for name, values in list(models.items())[:_MAX_MODELS]
        }
        return Metrics(loads=loads) if loads else None

    async def interpret_health(self, fetcher: RouteFetcher, response: Response) -> tuple[Health, str] | None:
        if response.status == 400:
            return Health.FAILING, "Triton says that it is not ready: a model has not loaded"
        return None
