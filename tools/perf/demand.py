"""What the demand pages cost on a large fleet, and what the demo's import costs.

Run it as `.venv/bin/python -m tools.perf.demand`. It uses a database of its own.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

ENDPOINTS, REPLICAS, DAYS = 100, 2, 120


@contextmanager
def measured(name: str) -> Iterator[None]:
    from django.db import connection
    from django.test.utils import CaptureQueriesContext

    began = time.process_time()
    with CaptureQueriesContext(connection) as queries:
        yield
    print(f"{name}: {time.process_time() - began:.2f} CPU-seconds, {len(queries)} queries")


def main() -> None:
    from django.test import Client
    from django.utils import timezone

    from endpoints.history import CHECK_FIELDS
    from endpoints.models import Replica
    from endpoints.service import save_endpoint
    from endpoints.spec import EndpointSpec
    from gpulse.core.auth.principals import create_token
    from gpulse.core.models import Block, Role
    from gpulse.core.timeseries import rollups
    from gpulse.core.timeseries.store import to_ms
    from gpulse.core.timeseries.units import PEAK, WINDOW_MS
    from gpulse.simulator.traffic import traffic_profiles

    client = Client(headers={"Authorization": f"Bearer {create_token('benchmark', Role.ADMIN)}"})
    for number in range(ENDPOINTS):
        replicas = [
            {"url": f"http://gpu-{number}-{replica}:8000", "node": f"gpu-{number}-{replica}"}
            for replica in range(REPLICAS)
        ]
        save_endpoint(EndpointSpec.model_validate({"name": f"model-{number}", "replicas": replicas}))
    assert client.get("/api/v1/endpoints").status_code == 200

    times_ms = (to_ms(timezone.now()) // WINDOW_MS - np.arange(DAYS * 144, 0, -1)) * WINDOW_MS
    random, cycle = np.random.default_rng(0), 3000 - 2000 * np.cos(times_ms / 86_400_000 * 2 * np.pi)
    columns = {name + end: cycle * random.normal(1, 0.05, len(cycle)) for name in CHECK_FIELDS for end in ("", PEAK)}
    rollups.write("sample", times_ms, columns | {"up": 0 * cycle + 1000, "waiting": 0 * cycle})
    days = list(Block.objects.values("step_ms", "start_ms", "data"))
    for replica in Replica.objects.all():
        Block.objects.bulk_create(Block(series=replica.check_series, **day) for day in days)

    for address in ("/demand", "/demand/model-0", "/what-if?node=gpu-0-0&growth=2"):
        with measured(address):
            assert client.get(address).status_code == 200
    with measured("The demo's import, with making its files"):
        for number, story in enumerate(traffic_profiles(time.time()).values()):
            route = f"/api/v1/imported-history/model-{number}"
            assert client.post(route, story.history_csv(1), content_type="text/csv").status_code == 200


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.pop("GPULSE_DATABASE_URL", None)
        os.environ["GPULSE_DATA_DIR"] = folder
        from gpulse.server.startup import open_database

        open_database()
        main()
