"""llama.cpp's server. `/metrics` and `/slots` are answered by its inference loop, between two batches."""

from typing import Any

from gpulse.clients.engines.base import EngineAdapter, Health
from gpulse.clients.engines.fetcher import MODELS_PATH, RouteFetcher
from gpulse.clients.http import Fault, RequestFailed, Response
from gpulse.clients.metrics import Metrics, SchedulerMetrics, sums_by_field

_FIELDS = {
    "llamacpp:requests_deferred": "waiting",
    "llamacpp:requests_processing": "running",
    "llamacpp:kv_cache_usage_ratio": "kv_usage",
    "llamacpp:prompt_tokens_total": "prompt_tokens",
    "llamacpp:tokens_predicted_total": "generation_tokens",  # moves only as a request ends
    "llamacpp:n_decode_total": "activity",
}
_PROPS_PATH = "/props"
_BATCH_DEADLINE_FACTOR = 4  # in deadlines
_DISABLED_STATUSES = (404, 501)


class LlamaCpp(EngineAdapter):
    name = "llama.cpp"
    self_hosted = True
    health_path = "/health"

    async def detect(self, survey: RouteFetcher) -> bool:
        answer = await survey.get(MODELS_PATH)
        if isinstance(answer, Response) and (answer.headers.get("server") == self.name or _is_loading(answer)):
            return True
        if "default_generation_settings" in await survey.fields(_PROPS_PATH):
            return True
        return bool(sums_by_field(await survey.metrics_page(), _FIELDS))

    async def version(self, survey: RouteFetcher) -> str | None:
        return await survey.version(_PROPS_PATH, "build_info")

    async def loads_on_demand(self, survey: RouteFetcher) -> bool:
        listed = await survey.models() or []
        is_router = (await survey.fields(_PROPS_PATH)).get("role") == "router"
        return is_router or any(isinstance(model.get("status"), dict) for model in listed)

    async def metrics(self, survey: RouteFetcher) -> Metrics | None:
        # Reading `/metrics` would wake it.
        if (await survey.fields(_PROPS_PATH)).get("is_sleeping") is True:
            return Metrics(loads={"0": SchedulerMetrics(asleep=True)})
        answer = await _query_inference_loop(survey)
        if not (isinstance(answer, Response) and answer.ok):
            return None
        values = sums_by_field(answer.text, _FIELDS)
        load = SchedulerMetrics.model_validate(values) if values else _metrics_from_slots(answer.json_value())
        return Metrics(loads={"0": load}) if load else None

    async def explain(self, survey: RouteFetcher, answer: Response) -> tuple[Health, str] | None:
        return (Health.LOADING, "it is loading its model") if _is_loading(answer) else None

    async def is_silent(self, survey: RouteFetcher) -> bool:
        result = await _query_inference_loop(survey)
        return isinstance(result, RequestFailed) and result.fault == Fault.TIMEOUT


async def _query_inference_loop(survey: RouteFetcher) -> Response | RequestFailed | None:
    props = await survey.get(_PROPS_PATH)
    if isinstance(props, RequestFailed):
        return props
    result = await survey.metrics("/metrics", _BATCH_DEADLINE_FACTOR)
    is_off = isinstance(result, Response) and result.status in _DISABLED_STATUSES
    return await survey.get("/slots", _BATCH_DEADLINE_FACTOR) if is_off else result


def _is_loading(answer: Response) -> bool:
    error = answer.json_object().get("error")
    return answer.status == 503 and isinstance(error, dict) and error.get("message") == "Loading model"


def _metrics_from_slots(slots: object) -> SchedulerMetrics | None:
    """For a server without `--metrics`, which is its default."""
    if not (isinstance(slots, list) and slots and all(isinstance(s, dict) and "is_processing" in s for s in slots)):
        return None
    return SchedulerMetrics(
        running=sum(slot["is_processing"] is True for slot in slots), activity=sum(map(_position, slots))
    )


def _position(slot: dict[str, Any]) -> int:
    token = slot.get("next_token")
    token = token[0] if isinstance(token, list) and token else token
    decoded = token.get("n_decoded") if isinstance(token, dict) else None
    figures = (slot.get("id_task"), slot.get("n_prompt_tokens_processed"), decoded)
    return sum(figure for figure in figures if isinstance(figure, int) and abs(figure) < 2**40)
