"""Starts the monitoring systems that gpulse is compared with. Each scrapes the simulated nodes and runs the rules."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from fleet.history import GPU_FIELDS, HOST_FIELDS
from tests.support.services import free_port, require_program
from tools.perf.load.figures import Figure
from tools.perf.load.nodes import INTERVAL_SECONDS
from tools.perf.load.stack import Stack

_RULES = Path(__file__).parent / "prometheus-rules.yml"
_INTERVAL = f"{INTERVAL_SECONDS}s"
_IN_HISTORY = f"node_gpus_({'|'.join(GPU_FIELDS)})|node_host_({'|'.join(HOST_FIELDS)})"


@dataclass(frozen=True)
class Peer:
    processes: Sequence[str]  # their names in the stack
    query_url: str
    rules_url: str

    def work_done(self, name: str, targets: int) -> Iterator[Figure]:
        """Return figures that show whether it scraped every target and ran every rule."""
        with httpx.Client(trust_env=False, timeout=120) as api:

            def value_of(query: str) -> float | None:
                result = api.get(f"{self.query_url}/api/v1/query", params={"query": query}).json()["data"]["result"]
                return float(result[0]["value"][1]) if result else None

            yield Figure(f"targets that are up, {name}", value_of("sum(up)"), "", ("exactly", targets))
            yield Figure(f"values kept of a scrape, {name}", value_of("avg(scrape_samples_post_metric_relabeling)"))
            rules = api.get(f"{self.rules_url}/api/v1/rules").json()["data"]["groups"][0]["rules"]
        active = ", ".join(f"{len(rule['alerts'])} {rule['name']}" for rule in rules if rule.get("alerts"))
        working = sum(rule["health"] == "ok" for rule in rules)
        yield Figure(f"rules that work, {name}", working, "", ("exactly", len(rules)), f"pending or firing: {active}")


def _prometheus(stack: Stack, ports: Sequence[int], **job: Any) -> Peer:
    address = f"127.0.0.1:{free_port()}"
    config = _scrape_config(ports, **job) | {"rule_files": [str(_RULES)]}
    config["global"]["evaluation_interval"] = _INTERVAL
    (path := stack.folder / "prometheus.yml").write_text(json.dumps(config))
    storage = stack.folder / f"prometheus-{address}"
    flags = [f"--config.file={path}", f"--storage.tsdb.path={storage}", f"--web.listen-address={address}"]
    stack.start("prometheus", [require_program("prometheus", package="prometheus"), *flags])
    return Peer(["prometheus"], f"http://{address}", f"http://{address}")


def _prometheus_dropping_the_rest(stack: Stack, ports: Sequence[int]) -> Peer:
    """Keep only the values of which gpulse keeps history. Most of the rules then have no series to read."""
    keep = {"source_labels": ["__name__"], "regex": _IN_HISTORY, "action": "keep"}
    return _prometheus(stack, ports, metric_relabel_configs=[keep])


def _victoria_metrics(stack: Stack, ports: Sequence[int]) -> Peer:
    address, rules_address = (f"127.0.0.1:{free_port()}" for _ in range(2))
    (path := stack.folder / "victoria-metrics.yml").write_text(json.dumps(_scrape_config(ports)))
    (notifiers := stack.folder / "notifiers.yml").write_text("static_configs: []")  # none, as for Prometheus
    storage = stack.folder / "victoria-metrics"
    commands = {
        "victoria-metrics": [f"-promscrape.config={path}", f"-storageDataPath={storage}", f"-httpListenAddr={address}"],
        "vmalert": [
            *(f"-rule={_RULES}", f"-evaluationInterval={_INTERVAL}", f"-notifier.config={notifiers}"),
            *(f"-datasource.url=http://{address}", f"-httpListenAddr={rules_address}"),
        ],
    }
    for program, flags in commands.items():
        stack.start(program, [require_program(program, package="victoria-metrics"), *flags])
    return Peer(list(commands), f"http://{address}", f"http://{rules_address}")


def _scrape_config(ports: Sequence[int], **job: Any) -> dict[str, Any]:
    targets = [f"127.0.0.1:{port}" for port in ports]
    return {
        "global": {"scrape_interval": _INTERVAL},
        "scrape_configs": [{"job_name": "nodes", "static_configs": [{"targets": targets}], **job}],
    }


PROMETHEUS = "Prometheus"
PEERS: dict[str, Callable[[Stack, Sequence[int]], Peer]] = {
    PROMETHEUS: _prometheus,
    "Prometheus dropping the rest": _prometheus_dropping_the_rest,
    "VictoriaMetrics with vmalert": _victoria_metrics,
}
