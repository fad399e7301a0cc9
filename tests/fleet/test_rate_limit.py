from collections import Counter
from datetime import timedelta

import pytest

from fleet.ingest import rate_limit
from fleet.ingest.reports import REFUSED_COUNTERS, ingest
from fleet.models import Transport
from gpulse.core import heartbeats
from gpulse.protocol.envelope import REPORT_PATH, Envelope

BURST = 60


@pytest.fixture(autouse=True)
def small_burst(monkeypatch):
    monkeypatch.setattr(rate_limit, "BURST", BURST)


def refused(rig, envelopes):
    return Counter(
        refusal.reason for refusal in ingest(envelopes, Transport.CELERY, rig.now, queued_seconds=float("inf"))
    )


def test_a_noisy_node_is_refused_and_its_neighbour_is_not(rig):
    noisy, quiet = rig.node("noisy"), rig.node("quiet")
    noisy.send()
    rig.now += timedelta(seconds=10)
    flood = [noisy.seal(noisy.report()) for _ in range(BURST + 40)]
    assert refused(rig, [*flood, quiet.seal(quiet.report())]) == {"too-many": 40}
    assert heartbeats.read_counters(REFUSED_COUNTERS) == {"too-many": 40}
    assert quiet.row.last_seen is not None
    rig.now += timedelta(seconds=0.305)
    assert refused(rig, flood[BURST:]) == {"too-many": 10}


def test_an_hour_that_waited_in_the_queue_is_no_flood(rig):
    node, waiting = rig.node(), []
    for _ in range(360):
        rig.now += timedelta(seconds=10)
        waiting.append(node.seal(node.report()))
    assert refused(rig, waiting) == {}


@pytest.mark.parametrize("hours", [-5, 5])
def test_made_up_send_times_earn_nothing(rig, hours):
    node = rig.node()
    node.send()
    flood = [node.seal(node.report(), rig.now.timestamp() + 3600 * hours + step) for step in range(2 * BURST)]
    assert refused(rig, flood)["too-many"] >= BURST


def test_a_large_report_counts_as_several(rig):
    node = rig.node()
    padded = (node.report().model_dump_json().ljust(20 * rate_limit.BYTES_PER_REPORT) for _ in range(5))
    envelopes = [Envelope.seal(node.name, node.key, text, rig.now.timestamp()) for text in padded]
    assert refused(rig, envelopes) == {"too-many": 2}


def test_a_forger_cannot_spend_a_nodes_allowance(rig):
    node = rig.node()
    forged = Envelope.seal(node.name, "another key", node.report().model_dump_json())
    assert refused(rig, [*[forged] * 2 * BURST, node.seal(node.report())]) == {"bad-signature": 2 * BURST}


def test_over_http_the_agent_is_told_to_come_back(rig, client, monkeypatch):
    monkeypatch.setattr(rate_limit, "BURST", 0)
    node = rig.node()
    answer = client.post(REPORT_PATH, node.seal(node.report()).model_dump_json(), content_type="application/json")
    assert (answer.status_code, answer.headers["Retry-After"]) == (429, "1")
    assert answer.json() == {"detail": "gpu-1 sends more than the limit of 100 reports a second"}
