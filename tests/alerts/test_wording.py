from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from gpulse.alerts.incidents.payload import payload_of
from gpulse.alerts.models import Incident
from gpulse.alerts.receivers import message_text
from gpulse.alerts.receivers.base import Notice
from gpulse.alerts.wording import describe_cause, first_action_of, title_of

BEGAN = datetime(2026, 3, 4, 3, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("summary", "node", "title"),
    [
        ("chat is stuck: it has produced no token for 4 min", None, "chat is stuck"),
        ("chat (http://10.0.0.1:8000) is stuck: no token", None, "A replica of chat is stuck"),
        ("chat (http://10.0.0.1:8000) exited. It ran out of memory.", "gpu-7", "chat on gpu-7 exited"),
        ("chat (a:1) on GPU 2 of gpu-7 is 63% slower", "gpu-7", "chat on gpu-7 is 63% slower"),
        ("chat on GPU 2 of gpu-7 is 63% slower than its peers: it is hot", "gpu-7", "chat on gpu-7 is 63% slower"),
        (
            "chat (a:1) on GPU 2 of gpu-7 decodes 40% slower than at its start",
            "gpu-7",
            "chat on gpu-7 decodes 40% slower",
        ),
        (
            "A worker of an engine that has ended still holds 41.0 GiB of GPU 3 on gpu-7",
            "gpu-7",
            "Orphaned worker on gpu-7",
        ),
        ("chat's p95 time to first token (TTFT) is over its SLO of 500 ms", None, "chat's p95 TTFT is over its SLO"),
        (
            "The GPU memory of chat (a:1) on gpu-7 GPU 0 is climbing steadily, and runs out",
            "gpu-7",
            "chat's GPU memory keeps growing",
        ),
        (
            "chat at --gpu-memory-utilization 0.98 leaves only 0.4 GiB of gpu-7 GPU 0 for graphs",
            "gpu-7",
            "chat leaves only 0.4 GiB spare",
        ),
        (
            "The kernel on gpu-7 killed train.py (pid 7) at its memory limit",
            "gpu-7",
            "train.py was OOM-killed on gpu-7",
        ),
        ("gpu-7 GPU 1's PCIe link has narrowed from x16 to x4", "gpu-7", "GPU 1 on gpu-7 is down to PCIe x4"),
        ("The power brake is throttling gpu-7 GPU 0, GPU 1, GPU 2", "gpu-7", "GPUs on gpu-7 are throttled"),
        (
            "9 nodes are not reporting and 4 endpoints are down. They share a",
            None,
            "9 nodes are not reporting, and more",
        ),
        ("gpu-7.eu GPU 3 is lost", "gpu-7.eu", "GPU 3 on gpu-7.eu is lost"),
        ("gpu-7 GPU at 0000:3b:00 reported Xid 143: a failure", "gpu-7", "gpu-7 GPU at 0000:3b:00 reported Xid 143"),
        ("chat still serves, but lacks 1 of 3 replicas: no pod", None, "chat lacks 1 of 3 replicas"),
        (
            "chat still serves, but the state of a is unknown: 404",
            None,
            "chat has a replica in an unknown state",
        ),
        ("chat has cost about $1,200.50 today, over its limit of $9", None, "chat has cost about $1,200.50 today"),
        ("train.py (pid 7, user ada) caused Xid 31: a page fault", None, "train.py caused Xid 31"),
        ("x" * 300, None, "x" * 99 + "…"),
    ],
)
def test_a_title_keeps_what_is_wrong_and_where(summary, node, title):
    assert title_of(summary, "chat", node) == title


@pytest.mark.parametrize(
    ("action", "rest"),
    [
        ("Set --gpu-memory-utilization 0.78.", " Then restart it."),
        ("Run `pip install . X` there.", " gpulse recovers by itself."),
        ("It was upgraded while loaded. Reboot the node.", " Then check it."),
        ("The link is not configured: check the subnet manager.", " Then wait."),
        ("Reseat the GPU", ""),
    ],
)
def test_a_first_action_is_whole_and_has_an_instruction(action, rest):
    assert first_action_of(action + rest) == action


def test_a_fix_without_a_snippet_offers_its_command_to_copy():
    assert Incident(fix="Raise `limit`. On NVIDIA, run `nvidia-smi -pl 350`.").text_to_copy == "nvidia-smi -pl 350"
    assert Incident(fix="Raise `limit`.").text_to_copy == ""


def test_a_cause_that_no_table_lists_is_still_given_in_words():
    assert describe_cause("nccl-kv-stall") == "NCCL KV stall"


def message(**fields):
    stuck = {"rule": "stuck-queue", "cause": "engine-hang", "severity": "critical", "endpoint": "chat", "node": "gpu-7"}
    text = {"summary": "chat is stuck: no token", "fix": "Restart it.", "evidence": ["3 requests wait."]}
    incident = Incident(id=4, began_at=BEGAN, opened_at=BEGAN + timedelta(minutes=2), **stuck | text | fields)
    return message_text.body([Notice(uuid4(), "firing", payload_of(incident) | {"url": None})], 4000).splitlines()


@pytest.mark.django_db
def test_a_message_gives_the_title_the_state_the_action_and_then_the_evidence():
    assert message() == [
        "[CRITICAL] chat is stuck (node gpu-7)",
        "Still happening, since 03:12 UTC on Mar 4.",
        "What to do: Restart it.",
        "Cause: The engine stopped making progress",
        "• chat is stuck: no token",
        "• 3 requests wait.",
        "Incident 4",
    ]


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("fields", "state"),
    [
        ({"rule": "xid", "happened_at": BEGAN + timedelta(hours=1)}, "It last happened at 04:12 UTC on Mar 4."),
        ({"ended_at": BEGAN + timedelta(seconds=20)}, "Over after 20 s, and being watched."),
        ({"resumed_at": BEGAN + timedelta(minutes=9)}, "Still happening, since 03:21 UTC on Mar 4."),
    ],
)
def test_a_message_says_still_happening_only_of_an_impact_that_goes_on(fields, state):
    assert message(**fields)[1] == state
