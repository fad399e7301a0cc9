"""The views that start, upload, compare, cancel and delete benchmark runs."""

from django.contrib import messages
from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST, require_safe

from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity.benchmarks.api import run_by_id
from gpulse.capacity.benchmarks.comparison import compare_runs
from gpulse.capacity.benchmarks.lifecycle import cancel_run, delete_run, queue_run
from gpulse.capacity.benchmarks.target import refusal_reason
from gpulse.capacity.benchmarks.uploads import MAX_BYTES, read_uploaded_file, upload
from gpulse.capacity.models import LARGE_FIELDS, Run
from gpulse.common.errors import InputError
from gpulse.core.middleware.auth_middleware import require, role_required
from gpulse.core.models import Role
from gpulse.dashboard.forms.benchmarks import RunForm, UploadForm
from gpulse.dashboard.name_filter import filtered_page
from gpulse.dashboard.templatetags.figures import sentence
from gpulse.dashboard.views.benchmarks.tables import metric_label

_MAX_CHOICES = 200


def start(request: HttpRequest) -> HttpResponse:
    actor, now = require(request, Role.ADMIN).name, timezone.now()
    endpoints = [(view, refusal_reason(view)) for view in load_snapshot(now).endpoints]
    chosen = [pair for pair in endpoints if pair[0].row.name == request.GET.get("endpoint")]
    if not chosen or chosen[0][1]:
        listed = chosen or sorted(endpoints, key=lambda pair: bool(pair[1]))
        context = {"title": "Start a benchmark", **filtered_page(request, listed, lambda pair: pair[0].row.name)}
        return render(request, "benchmarks/choose.html", context, status=409 if request.method == "POST" else 200)
    endpoint, is_sweep = chosen[0][0], request.GET.get("kind") == "sweep"
    form = RunForm(request.POST or None, endpoint, is_sweep)
    if run_request := form.spec():
        try:
            return redirect("benchmark", queue_run(run_request, actor, now).pk)
        except InputError as error:
            form.add_error(None, f"Not started: {error}.")
    page = {"title": f"Benchmark {endpoint.row.name}", "form": form, "is_sweep": is_sweep}
    return render(request, "benchmarks/start.html", page, status=400 if form.errors else 200)


def upload_file(request: HttpRequest) -> HttpResponse:
    actor = require(request, Role.OPERATOR).name
    form = UploadForm(request.POST if request.method == "POST" else None, request.GET.get("endpoint", ""))
    if spec := form.spec():
        try:
            uploaded = upload(read_uploaded_file(request), spec, actor, timezone.now())
        except (InputError, RequestDataTooBig) as error:
            form.add_error(None, sentence(error))
        else:
            duplicates = len(uploaded.runs) - uploaded.new_count
            messages.success(
                request,
                f"Added {uploaded.new_count} run(s)." + f" {duplicates} had been added before." * bool(duplicates),
            )
            return redirect("benchmark", uploaded.runs[0].pk) if len(uploaded.runs) == 1 else redirect("benchmarks")
    context = {"title": "Upload a result", "form": form, "max_bytes": MAX_BYTES}
    return render(request, "benchmarks/upload.html", context, status=400 if form.errors else 200)


@require_safe
def compare(request: HttpRequest) -> HttpResponse:
    """Compare two runs. By default, the newest run with the previous one of the same kind and endpoint."""
    runs = Run.objects.exclude(summary_json={}).select_related("endpoint").defer(*LARGE_FIELDS)
    choices = list(runs[:_MAX_CHOICES])
    before, after = (_run_in_query(request, name) for name in ("before", "after"))
    after = after or next(iter(choices), None)
    if after and before is None:
        same_kind = runs.filter(is_sweep=after.is_sweep).exclude(pk=after.pk)
        before = same_kind.filter(endpoint=after.endpoint_id, dated_at__lte=after.dated_at).first() or same_kind.first()
    choices += [run for run in dict.fromkeys((before, after)) if run and run not in choices]
    context: dict[str, object] = {"title": "Compare runs", "choices": choices, "before": before, "after": after}
    try:
        if before and after:
            comparison = compare_runs(before, after)
            context |= {
                "comparison": comparison,
                "rows": [(metric_label(change.name), change) for change in comparison.changes],
            }
    except InputError as error:
        return render(request, "benchmarks/compare.html", context | {"error": error}, status=400)
    return render(request, "benchmarks/compare.html", context)


def _run_in_query(request: HttpRequest, name: str) -> Run | None:
    text = request.GET.get(name, "")
    return run_by_id(int(text[:30])) if text.isdecimal() else None


@require_POST
def cancel(request: HttpRequest, id: int) -> HttpResponse:
    actor = require(request, Role.ADMIN).name
    cancel_run(run_by_id(id), actor, timezone.now())
    return redirect("benchmark", id)


@require_POST
@role_required(Role.OPERATOR)
def delete(request: HttpRequest, id: int) -> HttpResponse:
    try:
        delete_run(run_by_id(id))
    except InputError as error:
        messages.error(request, sentence(error))
        return redirect("benchmark", id)
    messages.success(request, f"Run {id} is deleted.")
    return redirect("benchmarks")
