"""The shipped queries, against a real Prometheus that scrapes gpulse with a ServiceMonitor's labels."""

import json
import re
import subprocess
from datetime import timedelta
from pathlib import Path

import httpx
import pytest
import yaml
from django.utils import timezone

from endpoints.state.uptime import record_uptime
from gpulse.capacity.cost.gpu_time import record_holdings
from gpulse.capacity.figures.jobs import store_history_figures, store_traffic_figures
from gpulse.core import heartbeats
from gpulse.core.auth.principals import create_token
from gpulse.core.models import Role
from gpulse.simulator.batching.traces import Workload
from tests.capacity.fleets import node_with, serve
from tests.support.replay import Replay
from tests.support.scripted_server import ScriptedServer
from tests.support.services import free_port, require_program, running, wait_for

ROOT = Path(__file__).parents[2]
DASHBOARD = json.loads((ROOT / "deploy/grafana/gpulse.json").read_text())
KEDA = yaml.safe_load((ROOT / "deploy/keda-scaledobject.yaml").read_text())["spec"]["triggers"][0]["metadata"]
JOINS = re.findall(r"```promql\n(DCGM.*|.*gpulse_.*)\n```", (ROOT / "docs/prometheus.md").read_text())
TARGET_LABELS = {"endpoint": "http", "namespace": "monitoring", "service": "gpulse", "container": "web"}
DCGM_PAGE = "".join(
    f'DCGM_FI_DEV_{name}{{gpu="0",UUID="{uuid}"}} {value}\n'
    for name, values in {"POWER_USAGE": (300, 200, 100), "GPU_TEMP": (60, 70, 50)}.items()
    for uuid, value in zip(("GPU-chat-1", "GPU-chat-2", "GPU-shared-0"), values, strict=True)
)


class Prometheus:
    def __init__(self, cleanup, folder, gpulse_url, exporter_port):
        program, port = require_program("prometheus", package="prometheus"), free_port()
        gpulse = {
            "job_name": "gpulse",
            "authorization": {"credentials": create_token("prometheus", Role.VIEWER)},
            "static_configs": [  # two web processes
                {"targets": [gpulse_url.removeprefix("http://")], "labels": TARGET_LABELS | {"pod": pod}}
                for pod in ("web-0", "web-1")
            ],
        }
        dcgm = {"job_name": "dcgm", "static_configs": [{"targets": [f"127.0.0.1:{exporter_port}"]}]}
        config = folder / "prometheus.yml"
        config.write_text(json.dumps({"global": {"scrape_interval": "2s"}, "scrape_configs": [gpulse, dcgm]}))
        flags = {"config.file": config, "storage.tsdb.path": folder / "data", "web.listen-address": f"127.0.0.1:{port}"}
        cleanup(running([program, *(f"--{name}={value}" for name, value in flags.items())], stderr=subprocess.DEVNULL))
        self.api = cleanup(httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", trust_env=False))
        wait_for(self._has_scraped, "Prometheus to scrape")

    def _has_scraped(self):
        try:
            return self.query("sum(up)") == {"": 3}
        except httpx.HTTPError:
            return False

    def query(self, expression, legend=""):
        """Return the values by their legends, in which `{{name}}` stands for a label."""
        result = self.api.get("query", params={"query": expression}).raise_for_status().json()["data"]["result"]
        values = {
            re.sub(r"{{(\w+)}}", r"{\1}", legend).format_map(series["metric"]): float(series["value"][1])
            for series in result
        }
        assert len(values) == len(result), expression
        return values

    def panels(self, endpoint):
        return {
            panel["title"]: {
                legend: value
                for target in panel["targets"]
                for legend, value in self.query(
                    target["expr"].replace("$endpoint", endpoint), target["legendFormat"]
                ).items()
            }
            for panel in DASHBOARD["panels"]
        }


@pytest.fixture
def fleet(transactional_db, rig, monkeypatch):
    """`chat` has two lightly loaded replicas. `code` and `embed` share a GPU, and `embed` is down."""
    require_program("prometheus", package="prometheus")
    rig.now = (rig.now + timedelta(hours=1)).replace(minute=4, second=0, microsecond=0)
    monkeypatch.setattr(timezone, "now", lambda: rig.now)
    settings = {"probe": "passive", "objectives": {"ttft": "500ms"}, "labels": {"team": "search"}}
    chat = Replay(rig, replicas=2, workload=Workload(2), agent=True, **settings)
    for server, percent in zip(chat.servers, (30, 50), strict=True):
        server.gpu_fields = {"utilization_percent": percent}
    node = node_with(rig, 2, "shared", utilization_percent=10)
    node.labels = {"team": "platform"}
    code = serve(rig, node, [0], "code", gib=30, utilization=0.4, rate=50, probe="passive")
    code.running, code.waiting = 3, 0
    embed = serve(rig, node, [0], "embed", gib=30, utilization=0.4, probe="passive", objectives={"error_percent": 1})
    rig.after_step += [lambda: heartbeats.beat(heartbeats.EVALUATION, rig.now), record_uptime]
    rig.run(300, 30)
    embed.close_port()
    rig.run(90, 10)
    for job in (record_holdings, store_history_figures, store_traffic_figures):
        job()


def test_the_shipped_queries_give_what_the_api_does(fleet, rig, live_server, as_role, cleanup, tmp_path):
    def api(path):
        return as_role(Role.VIEWER).get(f"/api/v1/{path}").json()

    exporter = cleanup(ScriptedServer({"/metrics": (200, DCGM_PAGE, {"Content-Type": "text/plain"})}))
    prometheus = Prometheus(cleanup, tmp_path, live_server.url.replace("localhost", "127.0.0.1"), exporter.port)
    chat = api("endpoints/chat")

    def percentiles(name):
        expected = {f"chat {percentile}": ms / 1000 for percentile, ms in chat["latency"][f"{name}_ms"].items()}
        return pytest.approx(expected)

    assert prometheus.panels(".+") == {
        "Evaluation": {"evaluation": 1},
        "Endpoints' open incidents": {"critical": 1, "warning": 0, "info": 0},
        "Endpoints by state": {"serving": 2, "down": 1},
        "TTFT": percentiles("ttft"),
        "ITL": percentiles("itl"),
        "End-to-end latency": percentiles("e2e"),
        "Replicas": {"chat needed": 1, "chat ready": 2, "code needed": 1, "code ready": 1, "embed ready": 0},
        "Requests": {"chat running": chat["running"], "chat waiting": 0, "code running": 3, "code waiting": 0},
        "SLO burn rate": {
            f"{slo['endpoint']} {slo['objective']} {window}": slo["burn_rate"]
            for window in ("5m", "1h")
            for slo in api(f"slos?range={window}")["items"]
        },
        "Error budget left": pytest.approx(
            {f"{slo['endpoint']} {slo['objective']}": slo["budget_left_percent"] / 100 for slo in api("slos")["items"]}
        ),
        "GPU utilization": {"chat": 40, "code": 10, "embed": 10},
        "Spare GPUs": {spare["endpoint"]: spare["gpus"] for spare in api("cost")["spare"]},
        "The fleet's GPUs by use": {"serving": 3, "free": 1},
    }
    assert prometheus.query("gpulse_slo_burn_rate{endpoint_name='embed',window='5m',pod='web-0'}")[""] > 10
    for title, values in prometheus.panels("chat").items():
        assert values and not any(legend.startswith(("code", "embed", "down")) for legend in values), title

    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", DASHBOARD["templating"]["list"][1]["query"]).groups()
    names = prometheus.api.get(f"label/{label}/values", params={"match[]": metric}).json()["data"]
    assert names == ["chat", "code", "embed"]
    assert prometheus.query(JOINS[0], "{{label_team}}") == {"search": 500, "platform": 100}
    assert prometheus.query(JOINS[1], "{{endpoint_name}}") == {"chat": 70, "code": 50, "embed": 50}
    assert (prometheus.query(KEDA["query"]), KEDA["threshold"], KEDA["ignoreNullValues"]) == ({"": 1}, "1", "false")
    assert prometheus.query(KEDA["query"].replace("chat", "embed")) == {}

    rig.now += timedelta(seconds=20)
    wait_for(lambda: prometheus.query("max(gpulse_evaluation_up)") == {"": 0}, "evaluation to show as stopped")
    assert prometheus.query(KEDA["query"]) == {}
    shown = {title: values for title, values in prometheus.panels(".+").items() if values}
    assert (shown.pop("Endpoints by state"), set(shown)) == ({"unknown": 3}, {"Evaluation", "GPU utilization"})
