import subprocess
import sys
import time

import pytest

from gpulse.agent.errors import AgentError
from gpulse.agent.probing import prober
from gpulse.clients import generation_probe, health_check, metrics
from gpulse.protocol.relayed import RelayedCheck, RelayedGeneration, RelayedIdentity, RelayedLoad, RelayedMetrics
from gpulse.protocol.report_size import report_json
from gpulse.simulator.engine import SimulatedVllm
from tests.agent.reports import engine_of
from tests.agent.supervised import report_where
from tests.support.scripted_server import HANG, ScriptedServer

pytestmark = pytest.mark.usefixtures("nvml", "only_our_processes")

GUARDED = """
from gpulse.simulator import engine
def guarded(method):
    def handle(self):
        is_allowed = self.headers.get("Authorization") == "Bearer key-1234" or not self.path.startswith("/v1")
        return method(self) if is_allowed else self.send_error(401)
    return handle
[handler] = [member for member in vars(engine).values() if hasattr(member, "do_POST")]
handler.do_GET, handler.do_POST = guarded(handler.do_GET), guarded(handler.do_POST)
engine.SimulatedVllm("org/model", port=PORT).start()
ready()
"""


@pytest.fixture
def engine(stack):
    engine = SimulatedVllm().start()
    stack.callback(engine.stop)
    return engine


@pytest.mark.parametrize(("flags", "env"), [(["--api-key", "key-1234", "two"], {}), ([], {"VLLM_API_KEY": "key-1234"})])
def test_an_engine_is_probed_with_its_own_key_which_stays_on_the_node(collector, vllm, tmp_path, flags, env):
    server, agent = vllm(*flags, env=env, code=GUARDED), collector(probe_engines=True)
    report = report_where(agent, lambda report: report.probed[0].generations)
    [probed] = report.probed
    assert (probed.url, probed.engine_id) == (server.url, engine_of(report, server).id)
    assert (probed.check.identity.models, probed.generations[0].outcome) == (["org/model"], "answered")
    assert probed.check.metrics.histograms["ttft"].bounds
    assert not any("key-1234" in text for text in (report_json(report), (tmp_path / "state/engines.json").read_text()))

    server.kill()
    [probed] = report_where(agent, lambda report: report.probed[0].check and not report.probed[0].engine_id).probed
    assert probed.check.health == "unreachable"


def test_a_frozen_engine_and_a_hung_server_delay_no_report(collector, engine, stack, monkeypatch):
    monkeypatch.setattr(prober, "_MIN_PENDING_SECONDS", 0.1)
    hung = stack.enter_context(ScriptedServer({"/v1/models": HANG}))
    engine.set_frozen(True)
    agent = collector(probe_urls=[f"{engine.url}/v1", hung.url])
    report_where(agent, lambda report: report.probed[0].waiting)
    started = time.monotonic()
    frozen, silent = agent.collect().probed
    assert time.monotonic() - started < 2
    assert (frozen.check.health, frozen.generations, silent.check) == ("ok", [], None)


def test_a_probe_that_a_health_check_may_have_counted_is_reported_however_young(collector, engine, monkeypatch):
    monkeypatch.setattr(prober, "_MIN_PENDING_SECONDS", 3600)
    monkeypatch.setattr(prober, "_MAX_INTERVAL_SECONDS", 0.2)
    engine.set_frozen(True)
    agent = collector(probe_urls=[engine.url])
    [probed] = report_where(agent, lambda report: report.probed[0].waiting).probed
    assert probed.waiting.sent_at <= probed.check.at


def test_a_passive_agent_asks_for_no_tokens_nor_any_agent_of_a_gateway(collector, engine, stack):
    gateway = stack.enter_context(ScriptedServer({"/v1/models": '{"data": [{"id": "gpt"}]}'}))
    agents = [collector(probe_urls=[engine.url], probe_passive=True), collector(probe_urls=[gateway.url])]
    for agent in agents:
        report_where(agent, lambda report: report.probed[0].check)
    time.sleep(0.3)
    assert [(probed.generations, probed.waiting) for agent in agents for probed in agent.collect().probed] == [
        ([], None)
    ] * 2


@pytest.mark.parametrize("url", ["ftp://localhost", "http://user:secret@localhost"])
def test_a_bad_address_is_refused_without_being_repeated(collector, url):
    with pytest.raises(AgentError, match=r"^--probe-url must") as refusal:
        collector(probe_urls=[url])
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("model", "relayed"),
    [
        (health_check.HealthCheck, RelayedCheck),
        (health_check.ServerIdentity, RelayedIdentity),
        (generation_probe.Generation, RelayedGeneration),
        (metrics.Metrics, RelayedMetrics),
        (metrics.SchedulerMetrics, RelayedLoad),
    ],
)
def test_a_report_can_carry_all_that_a_probe_finds(model, relayed):
    about_the_network = {"addresses", "cannot_connect"}  # an agent probes its own node
    sent_in_the_metrics = {"settings"}
    assert set(model.model_fields) - set(relayed.model_fields) <= about_the_network | sent_in_the_metrics


def test_an_agent_without_these_options_loads_none_of_their_code():
    heavy = "{'httpx', 'yaml', 'gpulse.agent.probing.prober', 'gpulse.agent.supervisors.supervision'}"
    code = f"import sys, gpulse.agent.run; sys.exit(sorted({heavy} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)
