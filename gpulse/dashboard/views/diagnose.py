"""The Diagnose page, where a log is pasted or uploaded. Nothing of the log is stored."""

from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.cache import never_cache

from gpulse.common.redaction import mask_log_text
from gpulse.dashboard.forms.base import CONFIG_FORMAT_CHOICES, CONFIG_FORMAT_NAMES
from gpulse.dashboard.log_upload import log_chunks
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.logs.analysis import diagnose
from gpulse.diagnosis.logs.decoding import LogError
from gpulse.diagnosis.memory.startup_excerpt import startup_excerpt

MAX_KEPT_BYTES = 256 * 2**10  # a longer text is slow to mask, and makes the box slow to type in
_PASTED_FILE_NAME = "pasted.log"  # static/controls.js sends the box's text as this file


@never_cache
def page(request: HttpRequest) -> HttpResponse:
    chosen = request.POST.get("as", "")
    context: dict[str, object] = {"title": "Diagnose", "config_formats": CONFIG_FORMAT_CHOICES, "chosen": chosen}
    if request.method != "POST":
        return render(request, "diagnose.html", context)
    context["pasted"] = pasted = _pasted_text(request)
    context["is_too_long_to_keep"] = pasted is None
    try:
        diagnosis = diagnose(log_chunks(request), ConfigFormat(chosen) if chosen in CONFIG_FORMAT_NAMES else None)
    except (LogError, RequestDataTooBig) as error:
        return render(request, "diagnose.html", context | {"error": error}, status=400)
    findings = [
        (
            finding,
            finding.changes.get(diagnosis.form),
            [(CONFIG_FORMAT_NAMES[form], change) for form, change in finding.changes.items() if form != diagnosis.form],
        )
        for finding in diagnosis.findings
    ]
    longest_phase_seconds = max((phase.seconds or 0 for phase in diagnosis.timeline.phases), default=0)
    if diagnosis.timeline.phases and not findings:
        context["startup_excerpt"] = startup_excerpt(log_chunks(request))
    return render(
        request,
        "diagnose.html",
        context | {"diagnosis": diagnosis, "findings": findings, "longest_phase_seconds": longest_phase_seconds},
    )


def _pasted_text(request: HttpRequest) -> str | None:
    """Return the text to put back into the box, with its secrets masked, or None if it is too long to keep."""
    upload = request.FILES.get("file")
    if upload and upload.name == _PASTED_FILE_NAME:
        pasted = upload.read(MAX_KEPT_BYTES + 1)
    else:
        pasted = request.POST.get("log", "").encode()
    return mask_log_text(pasted.decode(errors="replace")) if len(pasted) <= MAX_KEPT_BYTES else None
