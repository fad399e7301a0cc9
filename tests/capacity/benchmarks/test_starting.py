from datetime import timedelta

import pytest
from django.forms.models import model_to_dict

from endpoints.models import Endpoint
from endpoints.snapshot_loader import REPLICAS
from gpulse.bench.messages import RunUpdate
from gpulse.bench.progress import RunProgress
from gpulse.capacity.benchmarks.charts import copy_charts
from gpulse.capacity.benchmarks.lifecycle import claim_run, expire_stale_runs
from gpulse.capacity.benchmarks.queries import benchmark_periods
from gpulse.capacity.benchmarks.recording import record_end, record_progress
from gpulse.capacity.models import Run
from gpulse.core.models import Block, Role, Sample
from gpulse.dashboard.forms.endpoint import EndpointForm
from tests.capacity.benchmarks.samples import API, file_of, last_sweep, result, send, start, sweep

BILLED = "https://api.runpod.ai/v2/abc/openai"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, "does not allow benchmarks"),
        ({"url": BILLED, "allow_benchmarks": True}, "allow_benchmarks: billed"),
        ({"url": None, "runpod": {"endpoint_id": "abc", "api_key": "k"}, "allow_benchmarks": "billed"}, "no URL"),
        ({"engine": "http", "allow_benchmarks": True}, "not an engine"),
    ],
)
def test_what_cannot_be_run_is_refused_with_the_reason(rig, admin, settings, reason):
    rig.endpoint(**settings)
    answer = start(admin)
    assert (answer.status_code, Run.objects.count()) == (409, 0) and reason in answer.json()["detail"]
    assert reason in admin.get("/benchmarks/new?endpoint=chat").text


def test_only_an_admin_starts_or_cancels_and_only_one_run_at_a_time(rig, admin, as_role):
    rig.endpoint(url=BILLED, allow_benchmarks="billed")
    operator = as_role(Role.OPERATOR)
    assert start(operator).status_code == operator.post("/benchmarks/new?endpoint=chat").status_code == 403
    address = f"{API}/{start(admin).json()['id']}"
    assert start(admin).status_code == admin.delete(address).status_code == 409
    assert operator.post(f"{address}/cancel").status_code == 403
    assert admin.post(f"{address}/cancel").json()["state"] == "cancelled"
    assert claim_run(Run.objects.get().pk, rig.now) is None
    assert (start(admin).status_code, admin.delete(address).status_code) == (201, 204)


def test_a_request_that_is_out_of_bounds_or_names_a_file_gets_one_line(rig, admin):
    rig.endpoint(allow_benchmarks=True)
    for fields, words in [
        ({"num_prompts": 10**30}, "num_prompts"),
        ({"request_rate": "nan"}, "request_rate"),
        ({"num_prompts": 20_000, "request_rate": 1}, "over an hour"),
        ({"num_prompts": 20_000, "input_len": 100_000}, "prompt tokens"),
        ({"dataset_path": "prompts.json"}, "not a known setting"),
        ({"sweep": True}, "needs a latency objective"),
        ({"sweep": True, "ttft_ms": 500, "request_rate": 2}, "only for a single run"),
        ({"replica": "http://elsewhere:8000"}, "no such replica"),
        ({"label": "a\0b"}, "printable"),
        ({"endpoint": "other"}, "no endpoint named other"),
    ]:
        answer = start(admin, **fields)
        assert answer.status_code in (400, 422) and words in answer.json()["detail"], fields
    assert not Run.objects.exists()


@pytest.mark.parametrize(("replica", "url", "count"), [(None, "http://gateway:1", 2), ("http://b:1", "http://b:1", 1)])
def test_a_run_notes_how_many_working_replicas_stood_behind_its_target(rig, admin, replica, url, count):
    servers = rig.endpoint(url="gateway:1", replicas=["a:1", "b:1", "c:1"], allow_benchmarks=True)
    servers[2].close_port()
    rig.run(20, 10)
    assert claim_run(start(admin, replica=replica).json()["id"], rig.now).url == url
    assert (Run.objects.get().target_url, Run.objects.get().replicas) == (url, count)


def test_the_permission_goes_through_the_form_and_is_read_again_at_the_start_and_during_a_run(rig, admin):
    rig.endpoint(allow_benchmarks="true"), rig.endpoint("other", allow_benchmarks=True)
    shown = {field.name: field.value() or "" for field in EndpointForm(None, Endpoint.objects.get(name="chat"))}
    assert EndpointForm(shown).spec().allow_benchmarks is True
    queued, running = start(admin).json()["id"], start(admin, endpoint="other").json()["id"]
    assert claim_run(running, rig.now) and not claim_run(running, rig.now)
    rig.endpoint(), rig.endpoint("other")
    assert claim_run(queued, rig.now) is None and "does not allow" in Run.objects.get(pk=queued).reason
    assert "no longer allows" in record_progress(running, None, None, rig.now)


def test_an_edit_while_a_run_is_claimed_does_not_send_the_old_key_to_the_new_url(rig, chat, admin, monkeypatch):
    run_id, read_replicas = start(admin).json()["id"], REPLICAS.read

    def edit_and_read(*arguments):
        rig.endpoint(url="http://elsewhere:8000", allow_benchmarks=True, api_key="another-key")
        return read_replicas(*arguments)

    monkeypatch.setattr(REPLICAS, "read", edit_and_read)
    order = claim_run(run_id, rig.now)
    assert (order.url, order.access.api_key) == ("http://elsewhere:8000", "another-key")


def test_a_run_that_nothing_takes_says_so_and_never_starts_late(rig, chat, admin):
    run_id = start(admin).json()["id"]
    rig.now += timedelta(seconds=15)
    assert "No worker has taken it" in admin.get(f"/benchmarks/{run_id}").text
    rig.now += timedelta(hours=3)
    assert claim_run(run_id, rig.now) is None
    assert (start(admin).status_code, Run.objects.get(pk=run_id).state) == (201, "failed")


def test_a_run_whose_process_died_is_lost_and_keeps_its_steps(rig, chat, admin):
    run_id, began = start(admin, sweep=True, ttft_ms=500).json()["id"], rig.now
    claim_run(run_id, began)
    beat = began + timedelta(seconds=20)
    record_progress(run_id, RunProgress("measuring", 10, 3), sweep(began, missed=(), partial=True), beat)
    expire_stale_runs(beat + timedelta(seconds=30))
    assert "3 of 10" in admin.get(f"/benchmarks/{run_id}").text
    expire_stale_runs(later := beat + timedelta(minutes=1))
    run = Run.objects.get()
    assert (run.state, run.summary.best_rate, last_sweep(run.endpoint)) == ("lost", 4, None)
    assert benchmark_periods([run.endpoint], began - timedelta(days=1)) == {run.endpoint_id: [(began, beat)]}
    assert claim_run(run_id, later) is None and record_progress(run_id, None, None, later)


@pytest.mark.parametrize(
    ("fields", "why_stopped", "state", "words"),
    [
        ({"partial": True}, "t cancelled it.", "cancelled", "t cancelled"),
        ({}, "t cancelled it.", "finished", ""),
        ({"completed": 0, "errors": [{"message": "HTTP 401", "count": 5}]}, "", "failed", "HTTP 401"),
        (None, "", "lost", "signal 9"),
    ],
)
def test_how_a_run_ends(rig, admin, fields, why_stopped, state, words):
    rig.endpoint(allow_benchmarks=True)
    claim_run(run_id := start(admin).json()["id"], rig.now)
    news = RunUpdate() if fields is None else RunUpdate(measured=result(rig.now, **fields), is_last=True)
    record_end(run_id, news, why_stopped, -9 if fields is None else 0, rig.now)
    run = Run.objects.get()
    assert (run.state, bool(run.result)) == (state, fields is not None) and words in run.reason


def test_a_sweep_from_the_form_keeps_its_settings_and_charts_but_no_key(rig, chat, admin):
    answer = admin.post("/benchmarks/new?endpoint=chat&kind=sweep", {"ttft_ms": "500", "label": "<b>x</b>"})
    run_id, began = Run.objects.get().pk, rig.now
    assert claim_run(run_id, began).access.api_key == "hush-hush-key"
    rig.run(10, 10)
    record_end(run_id, RunUpdate(measured=sweep(began), is_last=True), "", 0, rig.now)
    assert "hush" not in str(model_to_dict(Run.objects.get()))
    assert send(admin, admin.get(f"{API}/{run_id}/result").content, endpoint="chat").json()["new"] == 0
    measured = last_sweep(Endpoint.objects.get())
    assert (measured.best_rate, measured.replicas, len(Run.objects.get().setup.gpus), measured.settings_changed) == (
        4,
        1,
        1,
        False,
    )
    assert admin.get("/api/v1/history/endpoints/chat").json()["marks"][0]["kind"] == "benchmark"

    rig.nodes[0].engines[0] = rig.nodes[0].engines[0].model_copy(update={"flags": {"max-num-seqs": "256"}})
    rig.run(30, 15)
    assert last_sweep(Endpoint.objects.get()).settings_changed is True
    later = send(admin, file_of(sweep(rig.now, passed=(2,))), endpoint="chat").json()["items"][0]["id"]
    comparison = admin.get(f"{API}/compare?before={run_id}&after={later}").json()
    assert (
        comparison["regressed"] and {"name": "--max-num-seqs", "before": "64", "after": "256"} in comparison["settings"]
    )
    assert "--max-num-seqs" in admin.get("/benchmarks/compare").text
    back = f"compare?before={later}&after={run_id}"
    assert admin.get(f"{API}/{back}").json()["improved"] and not comparison["improved"]
    assert f"Run {run_id} is better than run {later}." in admin.get(f"/benchmarks/{back}").text

    copy_charts(rig.now)
    for model in (Sample, Block, Endpoint):
        model.objects.all().delete()
    lines = {line["metric"]: line["values"] for line in admin.get(f"{API}/{run_id}/history").json()["lines"]}
    assert (lines["utilization_percent"][0], lines["kv_usage_percent"][0], lines["run_in_flight"][0]) == (97, 50, 2)
    page = admin.get(answer.url).text
    assert "--max-num-seqs=64" in page and 'data-metric="kv_usage_percent"' in page and "--goodput ttft:500" in page
    assert "<polyline" in page and "<b>x</b>" not in page
