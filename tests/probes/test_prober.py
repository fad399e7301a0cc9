"""Claimed probes on the real outbound loop, against servers on loopback."""

import pytest
from django.db import OperationalError
from django.utils import timezone

from endpoints.models import Replica
from endpoints.service import save_endpoint
from endpoints.spec import EndpointSpec
from gpulse.clients.generation_probe import CHAT_PATH, ProbeOutcome
from gpulse.core.models import Sample
from gpulse.core.runtime import background
from probes import prober, record, schedule
from tests.support.scripted_server import HANG, ScriptedServer, recorded, recorded_vllm
from tests.support.services import wait_for

pytestmark = pytest.mark.usefixtures("close_background_connection")


def watch(name, server, count):
    """Each replica is a path of the one server."""
    server.routes = {f"/{n}{path}": answer for n in range(count) for path, answer in recorded_vllm().items()}
    save_endpoint(EndpointSpec(name=name, replicas=[f"{server.url}/{n}" for n in range(count)], interval="1s"))


def run(claim):
    schedule.make_all_due(now := timezone.now())
    return background.submit(prober.run_all(claim(now)))


def seen(name):
    return [row.observation for row in Replica.objects.filter(endpoint__name=name)]


@pytest.mark.parametrize("hang", [HANG, [recorded("chat-stream.sse")[:600], HANG]], ids=["at once", "in mid-stream"])
def test_endpoints_that_hang_hold_up_no_other(cleanup, hang):
    well = cleanup(ScriptedServer())
    with ScriptedServer() as hung:
        watch("hung", hung, 4)
        watch("well", well, 2)
        run(schedule.claim_checks).result(60)
        hung.routes = dict.fromkeys(hung.routes, hang)
        probes = run(schedule.claim_generations)
        wait_for(lambda: sum(path.endswith(CHAT_PATH) for path in hung.paths) == 4, "the hung ones to be asked")
        wait_for(lambda: all(one.last_answer for one in seen("well")), "the others' answers")
        assert not probes.done() and not any(one.probes for one in seen("hung"))
    probes.result(60)
    assert all(one.last_probe.result.outcome != ProbeOutcome.ANSWERED for one in seen("hung"))


def test_results_wait_out_a_database_outage_and_are_stored_once(cleanup, monkeypatch):
    outage, save = [OperationalError("the server closed the connection")], record.replica_cache.save

    def failing_at_its_end(*arguments):
        save(*arguments)
        if outage:
            raise outage.pop()

    watch("chat", cleanup(ScriptedServer()), 3)
    monkeypatch.setattr(record.replica_cache, "save", failing_at_its_end)
    run(schedule.claim_checks).result(60)
    assert not outage and all(one.checked_at for one in seen("chat")) and Sample.objects.count() == 3


def test_probing_goes_on_after_results_had_to_be_given_up(cleanup, monkeypatch, caplog):
    def away(notes):
        raise OperationalError

    watch("chat", cleanup(ScriptedServer()), 3)
    with monkeypatch.context() as patch:
        patch.setattr(background, "_OUTAGE_SECONDS", 0)
        patch.setattr(record, "write", away)
        run(schedule.claim_checks).result(60)
    assert "were not recorded" in caplog.text and not any(one.checked_at for one in seen("chat"))
    run(schedule.claim_checks).result(60)
    assert all(one.checked_at for one in seen("chat"))
