import json

import pytest
from django.utils import timezone

from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity.placement import request
from gpulse.capacity.placement.search import PlacementSearch
from gpulse.core.models import Role
from gpulse.protocol import report as schema
from tests.capacity.fleets import node_with, put, report_with, serve
from tests.diagnosis.memory.models import LLAMA, LLAMA_70B
from tests.support.rig import process

L40S = {"name": "NVIDIA L40S", "total_mib": 46068, "compute_capability": "8.9"}
T4 = {"name": "Tesla T4", "total_mib": 15360, "compute_capability": "7.5"}
L4 = {"name": "NVIDIA L4", "total_mib": 23034, "compute_capability": "8.9"}
SHORT = {"max-model-len": "8192"}
FACTS = {"config_json": json.dumps(LLAMA)}


@pytest.fixture
def viewer(as_role, rig, monkeypatch):
    monkeypatch.setattr(timezone, "now", lambda: rig.now)
    return as_role(Role.VIEWER)


@pytest.fixture
def ask(viewer):
    def post(model=LLAMA, flags="", **more):
        body = {"model": model, "launch": f"--max-model-len 8192 {flags}", "engine_version": "0.32.0"} | more
        return viewer.post("/api/v1/placement", body, content_type="application/json").json()

    return post


def why_not(answer, node):
    return " ".join(next(room["why_not"] for room in answer["nodes"] if room["node"] == node))


def test_groups_stay_on_one_node_and_like_gpus_and_each_kind_is_predicted_once(rig, ask, monkeypatch):
    node_with(rig, 5), node_with(rig, 8, "gpu-2"), node_with(rig, 3, "gpu-3"), node_with(rig, 4, "small", **T4)
    mixed = node_with(rig, 4, "mixed")
    put(mixed, 3, name="NVIDIA H200", memory_total_bytes=143771 * 2**20)
    rig.run(10, 10)
    calls, predict = [], request.predict
    monkeypatch.setattr(request, "predict", lambda scenario: calls.append(1) or predict(scenario))
    found = ask(LLAMA_70B, "-tp 4")
    assert [place["node"] for place in found["places"]] == ["gpu-1", "gpu-2", "gpu-2"]
    assert len({uuid for place in found["places"] for uuid in place["gpus"]}) == 12
    assert (found["starts"], found["uncertain"], len(calls)) == (3, 0, 3)
    assert "needs 4 identical GPUs" in why_not(found, "mixed")
    assert "The weights take" in why_not(found, "small")


def test_allocated_unhealthy_and_incompatible_gpus_are_no_place_and_a_doubtful_one_is_uncertain(rig, ask):
    node, old = node_with(rig, 3), node_with(rig, 1, "old")
    put(node, 0, allocations=[schema.Allocation(scheduler="slurm", holder="12")]), put(node, 1, status="lost")
    old.driver = schema.Driver(version="535.183.06", cuda_version="12.2")
    report_with(node_with(rig, 1, "kube"), schedulers=[schema.Scheduler(name="kubernetes", doubt="it is unread")])
    rig.run(10, 10)
    found = ask(build={"cuda": "13.0"})
    assert [(place["gpus"], place["verdict"]) for place in found["places"]] == [
        (["GPU-gpu-1-2"], "starts"),
        (["GPU-kube-0"], "uncertain"),
    ]
    assert "Allocated to Slurm job 12" in why_not(found, "gpu-1")
    assert "the build needs 13.0" in why_not(found, "old")
    assert (found["if_released"], found["nodes"][0]["idle_holders"]) == (1, ["Slurm job 12"])


def test_a_gpu_is_shared_only_where_it_starts_and_the_neighbour_would_restart(rig, ask):
    for host, utilization in (("modest", 0.4), ("greedy", 0.9)):  # each holds less than the second would ask for
        serve(rig, node_with(rig, 1, host), [0], host, gib=32, utilization=utilization, flags=SHORT, rate=5)
    serve(rig, node_with(rig, 1, "full"), [0], "full")
    put(node_with(rig, 1, "lab"), 0, process(5, name="python train.py"), utilization_percent=50)
    rig.run(30, 10)
    found = ask(flags="--gpu-memory-utilization 0.45", idle_after="20s")
    assert [(place["node"], place["verdict"]) for place in found["places"]] == [
        ("modest", "starts"),
        ("lab", "uncertain"),
    ]
    assert found["places"][0]["shares_with"] == ["modest"]
    assert "greedy could then not restart" in why_not(found, "greedy")
    assert (why_not(found, "full"), found["if_released"]) == ("1 GPU: Held by full.", 1)


def test_more_replicas_of_an_endpoint_go_by_its_model_or_else_by_its_gpus(rig):
    node = node_with(rig, 5)
    node_with(rig, 1, "l40s", **L40S), node_with(rig, 1, "small", **T4)
    serve(rig, node, [0], "known", flags=SHORT, facts=FACTS), serve(rig, node, [1], "opaque")
    rig.endpoint("remote", "http://far:8000")
    rig.run(20, 10)
    snapshot = load_snapshot(rig.now)
    search, (known, opaque, remote) = PlacementSearch(snapshot), snapshot.endpoints
    assert [place.node for place in search.more_replicas(known).places] == ["gpu-1"] * 3 + ["l40s"]
    assert [place.node for place in search.more_replicas(opaque).places] == ["gpu-1"] * 3
    assert search.more_replicas(remote).starts is None


def test_the_page_and_the_csv_answer_both_questions_and_name_bad_input(rig, viewer, ask):
    serve(rig, node_with(rig, 3), [0], flags=SHORT, facts=FACTS)
    rig.run(20, 10)
    assert "?endpoint=chat" in viewer.get("/placement").text
    assert "Room for 2 more replicas of chat" in viewer.get("/placement", {"endpoint": "chat"}).text
    assert "Room for 1 replica of" in viewer.post("/placement", {"model": json.dumps(LLAMA), "launch": "-tp 2"}).text
    assert viewer.get("/api/v1/placement.csv", {"endpoint": "chat"}).text.count("gpu-1,starts") == 2
    assert viewer.get("/placement", {"endpoint": "nobody"}).status_code == 400
    assert viewer.post("/placement", {"model": "{", "build__cuda": "x"}).status_code == 400
    assert ask(None)["detail"].startswith("give the model")
    assert "more than 1024" in ask(flags="-tp 999 -pp 999")["detail"]
    assert ask(endpoint="chat")["detail"].startswith("give either")


@pytest.mark.parametrize(("cards", "utilization", "empty", "shared"), [(1, 0.3, 5, 2), (2, 0.3, 2, 1), (2, 0.9, 2, 0)])
def test_the_quick_searches_find_what_the_full_one_does(rig, monkeypatch, cards, utilization, empty, shared):
    home, crowded, _ = node_with(rig, cards), node_with(rig, 8, "gpu-2"), node_with(rig, 5, "gpu-3")
    serve(rig, home, range(cards), gib=79 * utilization, utilization=utilization, flags=SHORT, facts=FACTS)
    for index, gib in enumerate((70, 5, 71, 72, 10, 73, 74, 75)):
        put(crowded, index, process(gib, name="python", pid=index + 1))
    rig.run(20, 10)
    room = PlacementSearch(snapshot := load_snapshot(rig.now))
    calls, predict = [], request.predict
    monkeypatch.setattr(request, "predict", lambda scenario: calls.append(1) or predict(scenario))
    full = room.more_replicas(view := snapshot.endpoints[0])
    assert len(calls) <= 6  # of ten situations: none is tried that is fuller than one that failed
    assert sum(place.node == "gpu-2" for place in full.places) == shared
    assert room.count_more_replicas(view) == full.model_copy(update={"places": [], "nodes": []})
    groups = room.empty_groups(room.request_like(view), "", set())
    assert [[room.candidates[i].uuid for i in group] for group in groups] == [
        place.gpus for place in full.places[:empty]
    ]
    assert {place.node for place in full.places[:empty]} == {"gpu-3"}


@pytest.mark.parametrize("flags", ["", "--no-enable-chunked-prefill", "--max-model-len 999999"])
def test_a_shorter_context_is_offered_and_following_it_gives_that_count(rig, ask, flags):
    node_with(rig, 4, **L4), node_with(rig, 2, "small", **T4)
    rig.run(10, 10)
    found = ask(launch=flags)
    assert found["starts"] == 0 and found["offers"][-1]["starts"] == 4
    offer = found["offers"][-1]
    assert offer["change"] == f"--max-model-len {offer['max_model_len']}"
    pasted = ask(launch=f"{flags} {offer['change']}")
    assert (pasted["starts"], pasted["offers"]) == (4, [])
    assert ask(launch=flags, max_model_len=offer["max_model_len"])["places"] == pasted["places"]
    assert ask(LLAMA_70B, launch=flags)["offers"] == []


def test_an_endpoint_is_offered_a_context_for_each_smaller_gpu(rig, viewer):
    serve(rig, node_with(rig, 1), [0], facts=FACTS)
    node_with(rig, 4, "l4", **L4), node_with(rig, 1, "a30", **L4 | {"name": "NVIDIA A30", "total_mib": 30_000})
    rig.run(20, 10)
    found = viewer.get("/api/v1/placement", {"endpoint": "chat"}).json()
    assert (found["starts"], [offer["starts"] for offer in found["offers"]]) == (0, [1, 5])
    page = viewer.get("/placement", {"endpoint": "chat"}).text
    for offer in found["offers"]:
        assert f"<code>{offer['change']}</code>" in page
        followed = {"endpoint": "chat", "max_model_len": offer["max_model_len"]}
        assert f"Room for {offer['starts']} more replica" in viewer.get("/placement", followed).text
    assert viewer.get("/api/v1/placement.csv", {"endpoint": "chat"}).text.count(",offer,") == 2
