"""A node that gpulse itself refuses is not said to be down."""

import pytest

from fleet import enrolment
from gpulse.protocol.envelope import EnrolRequest


def ask_to_enrol(rig):
    with pytest.raises(enrolment.NameTaken):
        enrolment.enrol(EnrolRequest(name="gpu-1", claim="n" * 16), may_replace=False, address="10.0.0.7", now=rig.now)


def test_a_revoked_nodes_page_says_that_it_was_revoked_and_how_to_bring_it_back(rig, pager, as_role):
    node, admin = rig.node(), as_role("admin")
    rig.run(20)
    assert admin.delete("/api/v1/node-keys/gpu-1").status_code == 204
    node.is_reporting = False
    rig.run(120)
    assert (pager.heard(), pager.last["cause"]) == ([("node-silent", "open")], "key-revoked")
    assert "its key was revoked" in pager.last["summary"]
    assert "restart its agent with a token" in pager.last["fix"]
    assert "machine is up" not in pager.last["fix"]

    ask_to_enrol(rig)
    rig.run(20)
    [incident] = admin.get("/api/v1/incidents").json()["items"]
    assert "10.0.0.7 has asked to enrol" in " ".join(incident["evidence"])


def test_a_reinstalled_agent_that_waits_for_approval_is_named_in_the_page(rig, pager):
    node = rig.node()
    rig.run(20)
    node.is_reporting = False
    rig.run(10)
    ask_to_enrol(rig)
    rig.run(110)
    assert "approve the takeover" in pager.last["fix"]
