"""The page that shows where GPU memory went, from a pasted start-up log. Nothing of the log is stored."""

from contextlib import suppress
from typing import Any

from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.cache import never_cache

from endpoints.api.memory import LaunchDetailsIn, answer_memory_request
from gpulse.common.errors import InputError
from gpulse.common.redaction import mask_log_text
from gpulse.dashboard.forms.memory_log import MemoryLogForm
from gpulse.dashboard.log_upload import log_chunks
from gpulse.dashboard.memory_bar import rank_bars
from gpulse.diagnosis.logs.decoding import LogError, decode
from gpulse.diagnosis.memory.gpus import KNOWN_GPUS
from gpulse.diagnosis.memory.startup_excerpt import startup_excerpt

_MAX_SHOWN_CHARACTERS = 200_000


@never_cache
def page(request: HttpRequest) -> HttpResponse:
    form = MemoryLogForm(request.POST if request.method == "POST" else None)
    context: dict[str, Any] = {"title": "Memory breakdown", "form": form, "gpu_models": KNOWN_GPUS}
    if form.is_valid() and (details := form.validated(LaunchDetailsIn, form.filled_values())):
        try:
            result = answer_memory_request(log_chunks(request), details)
            context |= {"result": result, "ranks": rank_bars(result.ranks, result.limiting_rank, "unknown GPU")}
        except (InputError, RequestDataTooBig) as error:
            context["error"] = error
    if form.is_bound:
        with suppress(LogError, RequestDataTooBig):
            context |= _log_to_show(request)
    return render(request, "memory_log.html", context, status=400 if form.is_bound and "result" not in context else 200)


def _log_to_show(request: HttpRequest) -> dict[str, object]:
    """Return the masked log for the form, to be sent again. Of a long log, only the lines that are used."""
    text = ""
    for part in decode(log_chunks(request)):
        if len(text := text + part) > _MAX_SHOWN_CHARACTERS:
            return {"log": startup_excerpt(log_chunks(request)), "is_excerpt": True}
    return {"log": mask_log_text(text)}
