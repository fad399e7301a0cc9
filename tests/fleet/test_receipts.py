"""A real agent on real Redis loses no report. The test plays the worker, so it decides when the queue is read."""

from datetime import timedelta

import pytest
import redis

from fleet.ingest import reports as ingest
from fleet.ingest.queue import ReportQueue
from fleet.models import Node
from gpulse.core.auth.principals import create_token
from gpulse.core.models import Role, Sample
from gpulse.core.timeseries import store
from gpulse.protocol.envelope import ENROL_PATH, REPORT_PATH, REPORT_QUEUE, Envelope
from tests.support.nvml import FakeNvml
from tests.support.services import redis_server, wait_for

JSON = {"content_type": "application/json"}


class CeleryNode:
    def __init__(self, gpulse, server_url, broker_url):
        self.gpulse, self.server_url, self.token = gpulse, server_url, create_token("nodes", Role.AGENT)
        self.broker, self.worker = redis.Redis.from_url(broker_url), ReportQueue(broker_url)
        self.state = gpulse.folder / "agent"
        self.nvml = FakeNvml(gpulse.folder / "nvml")

    def start(self, *flags):
        flags = ["--name", "gpu-1", "--interval", "0.2", "--state-dir", self.state, *flags]
        env = self.nvml.env | {"GPULSE_TOKEN": self.token}
        self.process = self.gpulse.start("agent", "--server", self.server_url, *flags, env=env)

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def let_reports_wait(self, count=5):
        wait_for(lambda: self.broker.llen(REPORT_QUEUE) >= count, "reports in the queue")

    def work_until(self, condition, what):
        wait_for(lambda: self.worker.take_reports() or condition(), what)

    def work_until_stored(self, count, runs=1):
        """Until the first reports of each run are stored, with no gap."""

        def is_whole():
            stored = set(Sample.objects.filter(sequence__lt=count).values_list("run", "sequence"))
            return len(stored) == count * runs

        self.work_until(is_whole, f"the first {count} reports")

    def on_disk(self):
        return len(list(self.state.glob("spool/**/*.json")))


@pytest.fixture
def broker_url(cleanup, settings):
    settings.REDIS_URL = settings.AGENT_BROKER_URL = cleanup(redis_server())
    return settings.REDIS_URL


@pytest.fixture
def node(live_server, broker_url, gpulse):
    node = CeleryNode(gpulse, live_server.url, broker_url)
    yield node
    node.stop()
    node.broker.close()


def test_reports_that_wait_in_redis_are_not_resent_and_leave_the_disk_once_stored(node):
    node.worker.take_reports()
    node.start()
    node.let_reports_wait(20)
    assert not Sample.objects.exists() and node.on_disk() >= 19
    node.work_until(lambda: node.on_disk() < 10, "receipts")
    assert Node.objects.get().transport == "celery" and "sent again" not in node.gpulse.output


def test_a_flush_loses_no_report_even_if_the_agent_is_killed_before_it_learns_of_it(node):
    node.start()
    node.let_reports_wait(6)
    node.process.kill()
    node.process.wait()
    node.broker.flushall()
    node.start()
    node.let_reports_wait()
    node.broker.flushall()
    node.work_until_stored(5, runs=2)


def test_an_agent_whose_key_is_refused_enrols_again_and_loses_no_report(node):
    node.start()
    node.let_reports_wait()
    Node.objects.update(encrypted_key="")  # as `gpulse forget-secrets` does
    node.work_until_stored(20)


def test_an_agent_on_a_broker_that_no_worker_reads_turns_to_http(node, cleanup):
    node.start("--broker", cleanup(redis_server()))
    node.work_until_stored(20)
    assert Node.objects.get().transport == "http"


def test_a_revoked_node_stays_out_until_it_is_approved_and_then_sends_what_it_kept(node, as_role):
    admin = as_role(Role.ADMIN)
    node.start()
    node.let_reports_wait()
    assert admin.delete("/api/v1/node-keys/gpu-1").status_code == 204
    node.work_until(lambda: "Waiting for an admin" in node.gpulse.output and node.on_disk() > 15, "it to be refused")
    [key] = admin.get("/api/v1/node-keys").json()["items"]
    assert key["state"] == "revoked" and not Sample.objects.exists()
    admin.post("/api/v1/node-keys/gpu-1/approve", {"takeover": key["takeover"]["id"]}, **JSON)
    node.work_until_stored(20)


def ask(client, node, *reports, key=None):
    ids = ",".join(report.model_dump_json(include={"run_id", "sequence", "taken_at"}) for report in reports)
    envelope = Envelope.seal(node.name, key or node.key, f'{{"receipt_for":[{ids}]}}')
    return client.post(REPORT_PATH, envelope.model_dump_json(), **JSON)


def test_a_receipt_tells_of_the_signers_own_reports_before_and_after_they_are_packed(
    rig, client, django_assert_max_num_queries
):
    node, other = rig.node(), rig.node("gpu-2")
    reports = [node.report() for _ in range(3)]
    node.send(reports[0])
    node.send(reports[2])
    assert ask(client, node, *reports).json()["stored"] == [True, False, True]
    store.pack(rig.now + timedelta(hours=1))
    with django_assert_max_num_queries(5):
        assert ask(client, node, *reports).json()["stored"] == [True, False, True]
    assert ask(client, other, *reports).json()["stored"] == [False] * 3
    assert ask(client, node, *reports, key=other.key).status_code == 401
    assert ask(client, node, *reports * 200).status_code == 400


def test_a_report_that_can_never_be_stored_is_refused_so_that_it_does_not_block_the_spool(rig, client, monkeypatch):
    node = rig.node()
    monkeypatch.setattr(ingest.history, "sample_of", lambda *_: 1 / 0)
    assert client.post(REPORT_PATH, node.seal(node.report()).model_dump_json(), **JSON).status_code == 400


@pytest.fixture
def enrolled(as_role):
    """What an agent sends when its key is refused."""
    request = {"name": "gpu-1", "claim": "c" * 16}
    return request | {"proof": as_role(Role.AGENT).post(ENROL_PATH, request, **JSON).json()["proof"]}


def test_a_node_that_the_database_has_lost_pages_and_gets_no_key_until_it_is_approved(
    rig, pager, enrolled, client, as_role
):
    Node.objects.all().delete()
    assert [client.post(ENROL_PATH, enrolled, **JSON).status_code for _ in range(2)] == [409, 409]
    rig.run(120)
    assert (pager.heard(), pager.last["node"]) == ([("node-silent", "open")], "gpu-1")
    admin = as_role(Role.ADMIN)
    [key] = admin.get("/api/v1/node-keys").json()["items"]
    admin.post("/api/v1/node-keys/gpu-1/approve", {"takeover": key["takeover"]["id"]}, **JSON)
    assert client.post(ENROL_PATH, enrolled, **JSON).json()["key"]


def test_a_lost_node_that_waits_for_approval_gets_in_with_a_new_token(enrolled, client, as_role):
    Node.objects.all().delete()
    client.post(ENROL_PATH, enrolled, **JSON)
    assert as_role(Role.AGENT).post(ENROL_PATH, enrolled, **JSON).json()["key"]


@pytest.mark.parametrize("change", [{"name": "gpu-2"}, {"claim": "d" * 16}, {"proof": "0" * 64}, {"proof": None}])
def test_a_stranger_with_no_token_cannot_add_a_node(enrolled, client, change):
    Node.objects.all().delete()
    assert client.post(ENROL_PATH, enrolled | change, **JSON).status_code == 401
    assert not Node.objects.exists()


def test_a_revoked_node_with_no_token_cannot_even_ask_for_its_name(enrolled, client, as_role):
    admin = as_role(Role.ADMIN)
    admin.delete("/api/v1/node-keys/gpu-1")
    assert client.post(ENROL_PATH, enrolled, **JSON).status_code == 401
    [key] = admin.get("/api/v1/node-keys").json()["items"]
    assert (key["state"], key["takeover"]) == ("revoked", None)


def test_removing_a_revoked_node_does_not_let_its_agent_back_in(enrolled, client, as_role):
    admin, with_token = as_role(Role.ADMIN), as_role(Role.AGENT)
    admin.delete("/api/v1/node-keys/gpu-1")
    assert admin.delete("/api/v1/nodes/gpu-1").status_code == 204
    assert client.post(ENROL_PATH, enrolled, **JSON).status_code == 401 and not Node.objects.exists()
    assert with_token.post(ENROL_PATH, enrolled, **JSON).status_code == 409
    [key] = admin.get("/api/v1/node-keys").json()["items"]
    admin.post("/api/v1/node-keys/gpu-1/approve", {"takeover": key["takeover"]["id"]}, **JSON)
    assert with_token.post(ENROL_PATH, enrolled, **JSON).status_code == 200
    admin.delete("/api/v1/nodes/gpu-1")
    assert with_token.post(ENROL_PATH, enrolled, **JSON).status_code == 200
