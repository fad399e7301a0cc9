import asyncio
from datetime import timedelta

import pytest

from fleet import enrolment, exporters
from fleet.exporters import ExporterSpec
from fleet.history import history_of
from fleet.models import Event, Node
from gpulse.clients.exporters.page import ScrapeFailed, ScrapeProblem
from gpulse.clients.exporters.scrape import read_page, scrape
from gpulse.clients.http import Client, Fault, RequestFailed
from gpulse.common.errors import InputError
from gpulse.core.models import Role
from gpulse.fleetfile.apply import apply_fleet
from gpulse.fleetfile.fleet_file import read_fleet_file
from gpulse.protocol.envelope import EnrolRequest
from probes import exporter_scrapes
from probes.tasks import dispatch_probes, record_polls
from tests.support.exporter import IDLE, page, series, series_4_9
from tests.support.scripted_server import ScriptedServer
from tests.support.services import wait_for

REFUSED = ScrapeFailed(ScrapeProblem.UNREACHABLE, "the connection was refused")


class Exporter:
    """Answers the scrapes of a rig's clock with `answer`: a page, or a failure."""

    def __init__(self, rig):
        self.rig, self.answer = rig, page(series(0), series(1))

    def run(self, seconds):
        for _ in range(0, seconds, 5):
            self.rig.run(5)
            for job in exporter_scrapes.claim_scrapes(self.rig.now):
                result = read_page(self.answer, job.kind) if isinstance(self.answer, str) else self.answer
                exporter_scrapes.record_scrape(job, result, self.rig.now)


@pytest.fixture
def apply(db, tmp_path):
    def apply(text, **options):
        (path := tmp_path / "fleet.yaml").write_text(text)
        return [(item.change.value, item.what) for item in apply_fleet(read_fleet_file(path, {}), **options)]

    return apply


@pytest.fixture
def exporter(rig, apply):
    apply('nodes: [{name: gpu-7, dcgm: "http://gpu-7:9400"}]')
    exporter = Exporter(rig)
    exporter.run(10)
    return exporter


def test_its_gpus_and_their_history_arrive_as_an_agents_would(rig, exporter, as_role):
    exporter.run(20)
    viewer = as_role(Role.VIEWER)
    (node,) = viewer.get("/api/v1/nodes").json()["items"]
    assert (node["transport"], node["driver_version"], node["cuda_version"]) == ("dcgm", "580.65.06", None)
    assert [gpu["utilization_percent"] for gpu in viewer.get("/api/v1/gpus").json()["items"]] == [7, 7]
    assert "41" in history_of(Node.objects.get(), rig.now - timedelta(minutes=1), rig.now).model_dump_json()
    assert "gpulse cannot show which processes" in viewer.get("/nodes/gpu-7").text
    assert rig.ever() == []


def test_a_scrape_is_claimed_once_and_its_result_is_dropped_if_the_node_changed_meanwhile(rig, exporter):
    later = rig.now + timedelta(seconds=10)
    (job,) = exporter_scrapes.claim_scrapes(later)
    assert exporter_scrapes.claim_scrapes(later) == []
    exporters.save(Node.objects.get(), ExporterSpec(dcgm="gpu-8"))
    exporter_scrapes.record_scrape(job, REFUSED, later)
    assert Node.objects.values_list("exporter_url", "scrape_detail").get() == ("http://gpu-8:9400", "")


@pytest.mark.parametrize("reserved", [{"FB_RESERVED": 559}, {}])
def test_an_endpoint_with_a_node_and_a_launch_has_its_memory_setting_judged(rig, exporter, reserved):
    exporter.answer = page(series(0, {"FB_FREE": 500, "FB_USED": 80500} | reserved), series(1))
    launch = "CUDA_VISIBLE_DEVICES=0 vllm serve org/model --gpu-memory-utilization 0.99"
    rig.endpoint(url="http://gpu-7:8000", node="gpu-7", launch=launch)
    exporter.run(60)
    assert [(i.rule, i.cause, i.gpu) for i in rig.open()] == [("memory-mismatch", "low-headroom", "GPU-gpu-7-0")]


@pytest.mark.parametrize(
    ("second", "cause"),
    [("", "not-listed"), (series(1, IDLE | {"XID_ERRORS": 79}), "fell-off-bus")],
    ids=["gone", "79"],
)
def test_a_lost_card_is_named_in_the_exporters_terms(rig, exporter, second, cause):
    exporter.answer = page(series(0), second)
    exporter.run(50)
    (incident,) = rig.open("gpu-lost")
    assert (incident.cause, incident.gpu) == (cause, "GPU-gpu-7-1")
    assert len([opened for opened in rig.open() if opened.parent is None]) == 1
    assert "exporter" in str(incident.evidence) and "agent" not in f"{incident.evidence} {incident.fix}"


def test_an_exporter_that_stops_answering_is_a_silent_node_with_the_reason(rig, exporter, as_role):
    well, exporter.answer = exporter.answer, REFUSED
    exporter.run(80)
    (incident,) = rig.open()
    assert (incident.rule, incident.cause) == ("node-silent", "exporter-unreachable")
    assert "refused" in incident.evidence[0] and "dcgm-exporter" in incident.fix and "agent" not in incident.fix
    assert "cannot be read: the connection was refused" in as_role(Role.VIEWER).get("/nodes/gpu-7").text
    exporter.answer = well
    exporter.run(20)
    assert rig.open() == []


def test_a_node_is_not_blamed_for_the_time_in_which_nothing_scraped_it(rig, exporter):
    rig.run(600, step=60)
    exporter.answer = REFUSED
    exporter.run(30)
    assert rig.ever() == []


def test_another_machine_behind_the_address_is_not_the_loss_of_every_card(rig, exporter):
    exporter.answer = page(series(host="gpu-8"))
    exporter.run(80)
    assert rig.ever() == [("node-silent", "several-machines")]


def test_an_xid_is_an_event_when_its_code_changes_and_not_at_every_scrape(exporter):
    for code in (0, 31, 31, 13):
        exporter.answer = page(series(0, IDLE | {"XID_ERRORS": code}), series(1))
        exporter.run(10)
    assert [event.details.xid for event in Event.objects.all()] == [13, 31]


def test_a_node_with_no_name_takes_its_pages_once(rig, apply):
    fleet = "nodes: [{dcgm: 10.0.0.7}]"
    assert apply(fleet) == [("created", "node 10.0.0.7-9400")]
    exporter = Exporter(rig)
    exporter.run(10)
    exporter.answer = page(series(0, hostname="new-pod"), series(1, hostname="new-pod"))
    exporter.run(10)
    assert apply(fleet) == [("unchanged", "node gpu-7")]


def test_an_agents_name_is_not_taken_by_a_file_or_by_a_page(rig, apply):
    rig.node("gpu-7")
    with pytest.raises(InputError, match="line 2: an agent has enrolled as gpu-7"):
        apply("nodes:\n  - {name: gpu-7, dcgm: gpu-7}")
    apply("nodes: [{dcgm: 10.0.0.7}]")
    Exporter(rig).run(10)
    assert list(Node.objects.values_list("name", "transport")) == [("10.0.0.7-9400", "dcgm"), ("gpu-7", "http")]


def test_an_agent_takes_a_scraped_node_only_with_an_admins_approval(rig, exporter):
    request = EnrolRequest(name="gpu-7", claim="x" * 16)
    with pytest.raises(enrolment.NameTaken, match="dcgm-exporter"):
        enrolment.enrol(request, may_replace=True, address="", now=rig.now)
    node = Node.objects.get()
    enrolment.approve_takeover(node, node.rival_digest)
    assert enrolment.enrol(request, may_replace=False, address="", now=rig.now).key
    assert exporter_scrapes.claim_scrapes(rig.now + timedelta(hours=1)) == []


def test_pruning_removes_scraped_nodes_and_never_an_agents(rig, exporter, apply):
    rig.node("gpu-1")
    assert ("removed", "node gpu-7") in apply("endpoints: []", prune=True)
    assert Node.objects.get().name == "gpu-1"


@pytest.mark.parametrize(
    ("entries", "said"),
    [
        ("{name: a}", "dcgm is required"),
        ("{dgcm: a}", "did you mean dcgm"),
        ("{name: a b, dcgm: a}", "name must be up to 128"),
        ("{dcgm: 'http://me:hunter2@a'}", "no credentials$"),
        ("{dcgm: a}, {dcgm: 'http://a:9400/metrics'}", "already used"),
    ],
)
def test_a_bad_entry_is_refused_with_its_cause(apply, entries, said):
    with pytest.raises(InputError, match=said):
        apply(f"nodes: [{entries}]")


def test_the_api_tests_adds_and_changes_an_exporter(as_role, cleanup):
    server, admin = cleanup(ScriptedServer({"/metrics": page(series())})), as_role(Role.ADMIN)

    def send(method, path, client=admin, **body):
        return getattr(client, method)(f"/api/v1/{path}", {"dcgm": server.url} | body, content_type="application/json")

    assert send("post", "test-exporter").json()["hostname"] == "gpu-7"
    assert send("post", "nodes", as_role(Role.OPERATOR)).status_code == 403
    assert send("post", "nodes").json()["name"] == "gpu-7"
    assert send("post", "nodes").status_code == send("post", "nodes", name="gpu-7", dcgm="other").status_code == 409
    assert send("put", "nodes/gpu-7", name="renamed").json()["name"] == "renamed"


def test_the_form_tests_the_connection_without_saving_and_then_adds_the_node(as_role, cleanup):
    server, admin = cleanup(ScriptedServer({"/metrics": "<html>"})), as_role(Role.ADMIN)
    assert "Test connection" in admin.get("/add-node").text
    assert "has no DCGM series" in admin.post("/add-exporter", {"dcgm": server.url, "test": ""}).text
    server.routes["/metrics"] = page(series())
    assert "It lists 1 GPU," in admin.post("/add-exporter", {"dcgm": server.url, "test": ""}).text
    assert not Node.objects.exists()
    assert admin.post("/add-exporter", {"dcgm": server.url}).url == "/nodes/gpu-7"


@pytest.mark.parametrize(
    ("answer", "said"), [(page(series()), ""), ((404, ""), "/metrics returned 404")], ids=["ok", "404"]
)
def test_a_due_exporter_is_read_and_recorded_before_the_next_tick(probe_process, cleanup, answer, said):
    server = cleanup(ScriptedServer({"/metrics": answer}))
    node = exporters.add(ExporterSpec(name="gpu-7", dcgm=f"{server.url}/metrics"))
    dispatch_probes()
    wait_for(lambda: record_polls() or Node.objects.get().scrape_detail or node.gpus.count(), "it")
    assert (Node.objects.get().scrape_detail, node.gpus.count()) == (said, int(not said))


def test_an_exporter_is_not_blamed_while_our_own_network_is_down(rig, exporter, monkeypatch):
    async def offline(*arguments):
        raise RequestFailed(Fault.OFFLINE, "gpulse's own network failed")

    monkeypatch.setattr(Client, "request", offline)
    with pytest.raises(ScrapeFailed) as failure:
        asyncio.run(scrape("http://gpu-7:9400"))
    exporter.answer = failure.value
    exporter.run(120)
    assert (Node.objects.get().is_live(rig.now), rig.ever()) == (False, [])


def test_an_upgrade_to_4_9_keeps_the_gpus_and_their_history_and_opens_nothing(rig, apply):
    apply('nodes: [{name: gpu-7, dcgm: "http://gpu-7:9400"}]')
    exporter, start = Exporter(rig), rig.now
    exporter.answer = page(series(0, IDLE | {"XID_ERRORS": 48}), series(1))
    exporter.run(20)
    before = Node.objects.get().report.gpus
    exporter.answer = REFUSED
    exporter.run(10)
    exporter.answer = series_4_9(0, {"XID_ERROR": 48}) + series_4_9(1)
    exporter.run(60)
    node = Node.objects.get()
    assert (node.report.gpus, len(node.known_gpus), rig.ever(), Event.objects.count()) == (before, 2, [], 0)
    lines = history_of(node, start, rig.now, ["memory_used_bytes"]).lines
    assert [set(line.values) - {None} for line in lines] == [{1000 * 2**20}] * 2
