"""Seeds the demo with prices, weeks of load history and sweeps, through the API routes that a user would call."""

import time

import httpx

from gpulse.simulator.demo import Demo
from gpulse.simulator.sweeps import sweep_file

_SWEPT_ENDPOINTS = ("chat", "code")
_RUN = {"label": "baseline", "num_prompts": 100, "request_rate": 10, "input_len": 256, "output_len": 16}
_PRICES = {"H100": 2.99, "L40S": 1.1, "A10G": 0.75, "A40*": 0.4, "RTX": 0.35, "*": 0.8}


def seed_capacity_data(api: httpx.Client, demo: Demo) -> None:
    rates = [{"gpu": gpu, "per_hour": price} for gpu, price in _PRICES.items()]
    api.put("/prices", json={"rates": rates}).raise_for_status()
    for name, profile in demo.profiles.items():
        servers = demo.servers[name]
        history = profile.history_csv(len(servers))
        api.post(f"/imported-history/{name}", content=history, headers={"Content-Type": "text/csv"}).raise_for_status()
        if name in _SWEPT_ENDPOINTS:
            params = {"endpoint": name, "replicas": str(len(servers))}
            api.post("/benchmarks/upload", params=params, content=sweep_file(profile, servers[0])).raise_for_status()
    _run_a_benchmark(api)


def _run_a_benchmark(api: httpx.Client) -> None:
    """Start a benchmark once the endpoint has been probed, since a run uses the model that the probes found."""
    while api.get("/endpoints/support").raise_for_status().json()["state"] != "serving":
        time.sleep(1)
    api.post("/benchmarks", json={"endpoint": "support", **_RUN}).raise_for_status()
