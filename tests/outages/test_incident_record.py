"""The record of an incident is true, and stays with what it is about."""

import re
from datetime import datetime, timedelta

from gpulse.alerts.incidents import charts
from tests.support.busy_server import BusyServer
from tests.support.engine_process import NO_MEMORY_LOG, OOM_LOG, deploy

JSON = "application/json"


def incidents(client, query=""):
    return client.get(f"/api/v1/incidents?{query}").json()["items"]


def postmortem(client, rule):
    (incident,) = incidents(client, f"rule={rule}")
    return client.get(f"/api/v1/incidents/{incident['id']}/postmortem").text


def text_of(page):
    return " ".join(
        re.sub(
            r"<[^>]+>",
            " ",
            page.text.partition('<article class="incident">' if "<article" in page.text else "<main")[2],
        ).split()
    )


def test_a_short_outage_is_recorded_with_its_own_length_and_its_time_of_return(rig, chat, operator):
    crashed_at = rig.now
    chat.restart(rig, OOM_LOG, loading=15)
    rig.run(30)
    rig.run(660, step=30)
    (incident,) = incidents(operator)
    began, ended = (datetime.fromisoformat(incident[name]) - crashed_at for name in ("began_at", "ended_at"))
    assert (round(began.total_seconds()), round(ended.total_seconds()), incident["state"]) == (0, 20, "resolved")
    document = postmortem(operator, "oom-restart")
    assert "- Duration: 20 s\n" in document and f"pid {chat.engine.pid}" not in document
    assert f"- Impact ended: {crashed_at + timedelta(seconds=20):%Y-%m-%d %H:%M:%S} UTC" in document


def test_a_freeze_begins_at_its_last_token_so_that_before_leaves_it_out(rig, pager, chat, operator):
    frozen_at = rig.now
    chat.freeze()
    rig.run(150)
    assert abs(datetime.fromisoformat(pager.last["began_at"]) - frozen_at) <= timedelta(seconds=10)
    charts.copy_charts(rig.now)
    assert re.search(r"\| Tokens generated \| [^|]+ \| 20\.\d /s \| 0\.0 /s \|", postmortem(operator, "stuck-queue"))


def test_the_record_of_a_freeze_names_the_frozen_process_and_not_its_successor(rig, chat, operator):
    frozen_pid = chat.engine.pid
    chat.freeze()
    rig.run(120)
    chat.node.engines.clear()  # the agent reports the successor while the old process still holds the port
    chat.start()
    rig.run(20)
    chat.serve()
    rig.run(40)
    assert f"--pid {frozen_pid}\n" in postmortem(operator, "stuck-queue")


def test_the_record_of_an_overload_keeps_the_advice_that_held_during_it(rig, pager, operator):
    rig.endpoint(objectives={"ttft": "500ms"})
    server = BusyServer(rig, "http://gpu-1:8000")
    server.ttft_seconds, server.waiting = 4, 30
    rig.run(540)
    server.ttft_seconds, server.waiting = 0.1, 0
    rig.run(360)
    document = postmortem(operator, "latency")
    assert [state for _, state in pager.heard()] == ["open", "resolved"]
    assert "queue" in document and "throttled" not in document


def test_every_crash_is_kept_with_its_cause_and_its_log(rig, chat, operator):
    for log in (OOM_LOG, OOM_LOG, NO_MEMORY_LOG):
        chat.restart(rig, log, loading=20)
        rig.run(20)
        rig.run(450, step=30)
    rig.run(180, step=30)
    document = postmortem(operator, "oom-restart")
    assert re.findall(r"### Exit (\d) of 3", document) == ["1", "2", "3"]
    assert (document.count("Tried to allocate 1.94 GiB") >= 2, "Free memory on device" in document) == (True, True)
    assert re.search(r"- Duration: 1 min \d+ s in all", document)


def test_an_incident_that_is_over_says_so_first_and_ranks_below_what_is_broken(rig, chat, operator):
    chat.restart(rig, OOM_LOG, loading=15)
    (crash,) = incidents(operator)
    assert "It is still happening." in text_of(operator.get(f"/incidents/{crash['id']}"))[:80]
    rig.run(30)
    assert "It is over: it lasted 20 s" in text_of(operator.get(f"/incidents/{crash['id']}"))[:80]
    overview = operator.get("/")
    assert "1 open incident, no longer happening" in overview.text and "badge critical" not in overview.text

    deploy(rig, "embed").server.close_port()
    rig.configure(rules={"endpoint-down": {"severity": "warning"}})
    rig.run(60)
    overview = text_of(operator.get("/"))
    assert overview.index("embed is down") < overview.index("Over after 20 s, and being watched. It was: chat exited")


def test_a_renamed_endpoint_keeps_its_incidents_and_a_new_one_with_the_old_name_gets_none(rig, pager, as_role):
    admin, engine = as_role("admin"), deploy(rig)
    rig.run(20)
    engine.restart(rig, loading=60)
    rig.run(40)
    engine.exit()
    rig.run(60)
    count = len(incidents(admin, "endpoint=chat"))
    renamed = {"name": "assistant", "url": "chat.test:8000"}
    assert admin.put("/api/v1/endpoints/chat", renamed, content_type=JSON).status_code == 200
    deploy(rig, "other")
    assert (
        admin.post("/api/v1/endpoints", {"name": "chat", "url": "other.test:8000"}, content_type=JSON).status_code
        == 201
    )
    rig.run(20)
    assert [incident["endpoint"] for incident in incidents(admin, "endpoint=assistant")] == ["assistant"] * count
    assert count >= 2 and incidents(admin, "endpoint=chat") == []
    assert "is down" in admin.get("/endpoints/assistant").text and "is down" not in admin.get("/endpoints/chat").text


def test_a_new_endpoint_or_node_with_a_removed_ones_name_inherits_no_incident(rig, chat, as_role):
    admin = as_role("admin")
    chat.server.close_port()
    rig.run(60)
    rig.nodes.clear()
    assert [admin.delete(f"/api/v1/{path}").status_code for path in ("endpoints/chat", "nodes/gpu-1")] == [204, 204]
    rig.run(10)
    assert len(incidents(admin, "endpoint=chat")) == len(incidents(admin, "node=gpu-1")) == 1
    deploy(rig, node=rig.node())
    rig.run(20)
    assert incidents(admin, "endpoint=chat") == incidents(admin, "node=gpu-1") == []
    assert admin.get("/api/v1/incident-marks?endpoint=chat").json()["items"] == []


def test_a_removed_receiver_stays_in_past_timelines(rig, pager, chat, as_role):
    admin = as_role("admin")
    chat.server.close_port()
    rig.run(60)
    assert admin.delete("/api/v1/receivers/on-call").status_code == 204
    rig.run(20)
    timeline = admin.get(f"/api/v1/incidents/{pager.last['id']}/timeline").json()["items"]
    assert "Told on-call that it opened." in [entry["text"] for entry in timeline]
    assert admin.get("/api/v1/receivers").json()["items"] == []
