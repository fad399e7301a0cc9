"""llama.cpp's server. `/metrics` and `/slots` are answered by its inference loop, between two batches."""

from typing import Any

from gpulse.clients.engines.base import Adapter, Health
from gpulse.clients.engines.survey import MODELS_PATH, Survey
from gpulse.clients.http import Answer, Fault, RequestFailed
from gpulse.clients.metrics import Load, Metrics, sums_by_field

_FIELDS = {
    "llamacpp:requests_deferred": "waiting",
    "llamacpp:requests_processing": "running",
    "llamacpp:kv_cache_usage_ratio": "kv_usage",
    "llamacpp:prompt_tokens_total": "prompt_tokens",
    "llamacpp:tokens_predicted_total": "generation_tokens",  # moves only as a request ends
    "llamacpp:n_decode_total": "activity",
}
_PROPS_PATH = "/props"
_BATCH_PATIENCE = 4  # in deadlines
_SWITCHED_OFF = (404, 501)


class LlamaCpp(Adapter):
    name = "llama.cpp"
    self_hosted = True
    health_path = "/health"

    async def recognises(self, survey: Survey) -> bool:
        answer = await survey.get(MODELS_PATH)
        if isinstance(answer, Answer) and (answer.headers.get("server") == self.name or _is_loading(answer)):
            return True
        if "default_generation_settings" in await survey.fields(_PROPS_PATH):
            return True
        return bool(sums_by_field(await survey.metrics_page(), _FIELDS))

    async def version(self, survey: Survey) -> str | None:
        return await survey.version(_PROPS_PATH, "build_info")

    async def loads_on_demand(self, survey: Survey) -> bool:
        listed = await survey.models() or []
        is_router = (await survey.fields(_PROPS_PATH)).get("role") == "router"
        return is_router or any(isinstance(model.get("status"), dict) for model in listed)

    async def metrics(self, survey: Survey) -> Metrics | None:
        # Reading `/metrics` would wake it.
        if (await survey.fields(_PROPS_PATH)).get("is_sleeping") is True:
            return Metrics(loads={"0": Load(asleep=True)})
        answer = await _ask_the_loop(survey)
        if not (isinstance(answer, Answer) and answer.ok):
            return None
        values = sums_by_field(answer.text, _FIELDS)
        load = Load.model_validate(values) if values else _load_of_slots(answer.json_value())
        return Metrics(loads={"0": load}) if load else None

    async def explain(self, survey: Survey, answer: Answer) -> tuple[Health, str] | None:
        return (Health.LOADING, "it is loading its model") if _is_loading(answer) else None

    async def is_silent(self, survey: Survey) -> bool:
        result = await _ask_the_loop(survey)
        return isinstance(result, RequestFailed) and result.fault == Fault.TIMEOUT


async def _ask_the_loop(survey: Survey) -> Answer | RequestFailed | None:
    props = await survey.get(_PROPS_PATH)
    if isinstance(props, RequestFailed):
        return props
    result = await survey.metrics("/metrics", _BATCH_PATIENCE)
    is_off = isinstance(result, Answer) and result.status in _SWITCHED_OFF
    return await survey.get("/slots", _BATCH_PATIENCE) if is_off else result


def _is_loading(answer: Answer) -> bool:
    error = answer.json_object().get("error")
    return answer.status == 503 and isinstance(error, dict) and error.get("message") == "Loading model"


def _load_of_slots(slots: object) -> Load | None:
    """For a server without `--metrics`, which is its default."""
    if not (isinstance(slots, list) and slots and all(isinstance(s, dict) and "is_processing" in s for s in slots)):
        return None
    return Load(running=sum(slot["is_processing"] is True for slot in slots), activity=sum(map(_position, slots)))


def _position(slot: dict[str, Any]) -> int:
    token = slot.get("next_token")
    token = token[0] if isinstance(token, list) and token else token
    decoded = token.get("n_decoded") if isinstance(token, dict) else None
    figures = (slot.get("id_task"), slot.get("n_prompt_tokens_processed"), decoded)
    return sum(figure for figure in figures if isinstance(figure, int) and abs(figure) < 2**40)
