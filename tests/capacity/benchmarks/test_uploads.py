import json
from datetime import timedelta

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from endpoints.models import Change, Endpoint
from gpulse.bench.files import read_result
from gpulse.capacity.benchmarks import uploads
from gpulse.capacity.models import Run
from gpulse.core.models import Role
from tests.capacity.benchmarks.samples import API, VLLM, file_of, last_sweep, result, send, sweep


def test_a_detailed_file_is_one_run_however_it_is_saved_and_its_text_is_dropped(chat, admin):
    text = json.dumps(VLLM | {"generated_texts": ["a private answer"], "ttfts": [0.1]}, indent=1)
    files = [text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")]
    assert [send(admin, file, endpoint="chat").status_code for file in files] == [201, 200, 200]
    run = Run.objects.get()
    assert (run.summary.p99_ttft_ms, run.dated_at.year, run.started_at) == (1326.2, 2025, None)
    assert (run.setup, run.replicas) == (None, None) and "private" not in str(run.result)
    assert "today's may not be" in admin.get(f"/benchmarks/{run.pk}").text


@pytest.mark.parametrize("joint", ["\n", ""])
def test_an_appended_file_adds_each_result_that_is_new(admin, joint):
    documents = [json.dumps(VLLM | {"request_rate": rate}) for rate in (1, 2, 3)]
    assert send(admin, joint.join(documents[:2])).json()["new"] == 2
    answer = send(admin, joint.join(documents)).json()
    assert (answer["count"], answer["new"], Run.objects.count()) == (3, 1, 3)


def test_a_bad_file_gets_one_line_and_adds_nothing(admin, as_role, monkeypatch):
    good = json.dumps(VLLM)
    changes = [{"duration": float("nan")}, {"completed": 10**400}, {"completed": "many"}, {"gpulse": {"kind": "sweep"}}]
    changes += [{"gpulse": {"plan": {"extra_body": {"stop": text}}}} for text in ("\0", "\ud800")]
    odd = [json.dumps(VLLM | change) for change in changes]
    for content in [" ", "[]", "{}", "7", b"\xff\0\1", "[" * 100_000, good + good[:50], good * 101, *odd]:
        answer = send(admin, content)
        assert answer.status_code == 400 and answer.json()["detail"].startswith("the file "), content[:50]
    assert send(admin, good, endpoint="nope").status_code == 400
    assert send(admin, good, replicas=0).status_code == send(admin, good, endpoint="\1").status_code == 422
    assert send(as_role(Role.VIEWER), good).status_code == 403
    monkeypatch.setattr(uploads, "MAX_BYTES", 100)
    assert (send(admin, good).status_code, Run.objects.count()) == (413, 0)


@pytest.mark.parametrize(
    ("minutes_ago", "model", "has_changed", "is_known"),
    [
        (1, "org/model", False, True),
        (60, "org/model", False, False),
        (1, "x", False, False),
        (1, "org/model", True, False),
    ],
)
def test_only_a_fresh_result_takes_the_present_settings(rig, chat, admin, minutes_ago, model, has_changed, is_known):
    if has_changed:
        Change.objects.create(endpoint=Endpoint.objects.get(), at=rig.now, kind="flags")
    send(admin, file_of(result(rig.now - timedelta(minutes=minutes_ago), model_id=model)), endpoint="chat")
    run = Run.objects.get()
    assert (run.setup is not None, run.replicas) == (is_known, 1 if is_known else None)


def test_the_last_sweep_is_the_newest_whole_one_and_says_whether_it_found_a_limit(rig, admin):
    rig.endpoint()
    endpoint, day = Endpoint.objects.get(), timedelta(days=1)
    assert last_sweep(endpoint) is None
    send(admin, file_of(sweep(rig.now - 2 * day, missed=())), endpoint="chat", replicas=3)
    send(admin, file_of(sweep(rig.now - 9 * day, passed=(1,))), endpoint="chat")
    send(admin, file_of(sweep(rig.now - day, passed=(1,), partial=True)), endpoint="chat")
    last = last_sweep(endpoint)
    assert (last.best_rate, last.found_limit, last.replicas, last.settings_changed) == (4, False, 3, None)
    assert (last.output_tokens_per_second, last.mean_prompt_tokens, last.mean_output_tokens) == (400, 1000, 100)
    Change.objects.create(endpoint=endpoint, at=rig.now - day, kind="version")
    assert last_sweep(endpoint).settings_changed is True


def test_the_page_takes_a_file_and_the_lists_show_it(rig, admin):
    rig.endpoint()
    file = SimpleUploadedFile("sweep.json", file_of(sweep(rig.now, passed=())))
    page = admin.post("/benchmarks/upload", {"endpoint": "chat", "label": "=1+1", "file": file}).url
    assert "It was swept." in admin.get(page).text
    assert "none passed" in admin.get("/benchmarks?endpoint=chat").text and page in admin.get("/endpoints/chat").text
    assert ",chat,'=1+1," in admin.get(f"{API}.csv").text
    assert "Choose a result file" in admin.post("/benchmarks/upload", {"endpoint": "chat"}).text
    send(admin, json.dumps(VLLM))
    first, second = (run.pk for run in Run.objects.all())
    for address in ("/benchmarks/compare", f"{API}/compare"):
        assert admin.get(f"{address}?before={first}&after={second}").status_code == 400
    assert admin.get(f"/benchmarks/{10**30}").status_code == 404
    assert admin.post(f"{page}/delete").status_code == 302 and Run.objects.count() == 1


@pytest.mark.parametrize("spell", [float, str])
def test_failures_are_worked_out_from_counts_however_they_are_spelt(spell):
    assert read_result(json.dumps(VLLM | {"num_prompts": spell(10), "completed": spell(8)}).encode()).failed == 2
