import os
import shutil
import subprocess
from datetime import timedelta

from django.test import Client

from fleet.ingest.reports import ingest
from fleet.models import Gpu, Node, Transport
from gpulse.core.auth.principals import create_token
from gpulse.core.models import AuditEntry, Role, Sample
from gpulse.protocol.envelope import ENROL_PATH
from tests.support.rig import gpu

JSON = {"content_type": "application/json"}


def enrol(client, claim):
    return client.post(ENROL_PATH, {"name": "gpu-1", "claim": claim.ljust(16, "x")}, **JSON)


def approve(admin):
    takeover = admin.get("/api/v1/node-keys").json()["items"][0]["takeover"]["id"]
    assert takeover in admin.get("/node-keys").text
    admin.post("/approve-takeover/gpu-1?listed", {"takeover": takeover})


def test_a_revoked_key_is_refused_by_both_transports_and_comes_back_only_by_approval(rig, as_role):
    node, admin = rig.node(), as_role(Role.ADMIN)
    node.send()
    assert admin.delete("/api/v1/node-keys/gpu-1").status_code == 204
    for transport in (Transport.HTTP, Transport.CELERY):
        assert "revoked" in ingest([node.seal(node.report())], transport, rig.now)[0].detail
    assert Sample.objects.count() == 1 and "key was revoked" in admin.get("/nodes/gpu-1").text

    replacer = Client(headers={"Authorization": f"Bearer {create_token('r', Role.AGENT, may_replace_nodes=True)}"})
    assert [enrol(replacer, "claim-of-gpu-1").status_code for _ in range(2)] == [409, 409]
    assert AuditEntry.objects.values_list("action", "detail", "outcome", "times")[0] == ("enrol", "gpu-1", "refused", 2)
    approve(admin)
    old_key, node.key = node.key, enrol(replacer, "claim-of-gpu-1").json()["key"]
    node.send()
    assert node.key != old_key and node.row.key_revoked_at is None


def test_a_reinstalled_node_is_the_same_node_with_the_same_gpus_and_history(rig, as_role):
    node, agent = rig.node(), as_role(Role.AGENT)
    node.gpus = [gpu()]
    node.send()
    before = (Node.objects.get().pk, Gpu.objects.get().pk)
    assert enrol(agent, "reinstalled").status_code == 409
    approve(as_role(Role.ADMIN))
    node.key, node.run_id = enrol(agent, "reinstalled").json()["key"], "run-2"
    node.send()
    assert (Node.objects.get().pk, Gpu.objects.get().pk) == before and Sample.objects.count() == 2


def test_a_retired_node_is_listed_with_the_keys_and_can_be_removed(rig, as_role):
    admin = as_role(Role.ADMIN)
    rig.node("a").send(), rig.node("b").send()
    Node.objects.update(retired_at=rig.now + timedelta(minutes=1))
    assert [key["retired"] for key in admin.get("/api/v1/node-keys").json()["items"]] == [True, True]
    assert "/remove-node/a?listed" in admin.get("/node-keys").text
    admin.post("/remove-node/a?listed"), admin.delete("/api/v1/nodes/b")
    assert not Node.objects.exists()


def test_the_command_for_a_bare_machine_fails_when_its_download_does(as_role, tmp_path):
    command = as_role(Role.ADMIN).post("/api/v1/node-commands", b"", **JSON).json()["bare_machine"]
    (tmp_path / "curl").symlink_to(shutil.which("false"))
    assert subprocess.run(["sh", "-c", command], env={"PATH": f"{tmp_path}:{os.defpath}"}).returncode == 2
