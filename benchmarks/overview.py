"""What a frame of the overview costs at 8, 320 and 10,000 GPUs, beside the lists, a search and an evaluation.

Run it as `.venv/bin/python -m benchmarks.overview [FOLDER]`. It uses a database of its own, and writes its made-up
reports straight into it. Given a folder, it saves each page there as HTML.
"""

import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

from agent import report as schema
from diagnosis.sizes import GIB

NODE_COUNTS, GPUS_A_NODE, NODES_AN_ENDPOINT = (1, 40, 1250), 8, 5
PAGES = ("/", "/?colour=temperature", "/?wall=1", "/endpoints", "/nodes")


def report_of(number: int) -> schema.Report:
    chance = random.Random(number)
    load = chance.random()
    gpus = [
        schema.Gpu(
            uuid=f"GPU-{chance.getrandbits(128):032x}",
            index=index,
            name="NVIDIA H100 80GB HBM3",
            status="lost" if (number % 150, index) == (7, 3) else "ok",
            memory_total_bytes=80 * GIB,
            memory_reserved_bytes=GIB // 2,
            memory_used_bytes=round(75 * load * GIB),
            utilization_percent=round(100 * load * chance.uniform(0.8, 1)),
            temperature_celsius=round(32 + 50 * load + chance.uniform(0, 8)),
            power_watts=700 * load,
            processes=[
                schema.GpuProcess(pid=index, name="train", user="ada", memory_used_bytes=round(75 * load * GIB))
            ],
        )
        for index in range(GPUS_A_NODE)
    ]
    identity = {"node": f"sim-{number}", "run_id": "run", "sequence": 1, "taken_at": time.time()}
    rest = {"interval_seconds": 600, "simulated": True, "labels": {"rack": str(number // 20)}, "gpus": gpus}
    return schema.Report.model_validate({**identity, **rest, "driver": {"version": "580.65.06"}})


def add_nodes(numbers: range) -> None:
    from django.utils import timezone

    from clients.generation import Generation, Outcome
    from endpoints.models import Replica
    from endpoints.observation import Observation, Probe
    from endpoints.register import save_endpoint
    from endpoints.spec import EndpointSpec
    from fleet.models import Gpu, Node

    for number in numbers:
        report, now = report_of(number), timezone.now()
        node = Node.objects.create(
            name=report.node,
            report_json=report.model_dump_json(),
            enrolled_at=now,
            last_seen=now - timedelta(hours=number % 200 == 21),
            interval=timedelta(minutes=10),
        )
        Gpu.objects.bulk_create(Gpu(node=node, uuid=gpu.uuid, index=gpu.index, name=gpu.name) for gpu in report.gpus)
        if number % NODES_AN_ENDPOINT == 0:
            save_endpoint(EndpointSpec(name=f"model-{number}", url=f"http://sim-{number}.invalid", node=report.node))
    probe = Probe(at=timezone.now(), result=Generation(outcome=Outcome.ANSWERED, ttft_ms=50))
    Replica.objects.update(observation_json=Observation(probes=[probe] * 30).model_dump_json(exclude_defaults=True))


def cpu_ms(work: Callable[[], object]) -> int:
    began = time.process_time()
    work()
    return round(1000 * (time.process_time() - began))


def main() -> None:
    from django.db import transaction
    from django.test import Client
    from django.utils import timezone

    from alerts.evaluation import evaluate
    from alerts.spec import AlertSettings
    from core.access import create_token
    from core.models import Role
    from dashboard.hub import Topic, render_frames

    client = Client(headers={"Authorization": f"Bearer {create_token('benchmark', Role.VIEWER)}"})
    AlertSettings(pending=timedelta(0)).store()
    for before, count in zip((0, *NODE_COUNTS), NODE_COUNTS, strict=False):
        with transaction.atomic():
            add_nodes(range(before, count))
        print(f"{count * GPUS_A_NODE} GPUs\n  an evaluation: {cpu_ms(lambda: evaluate(timezone.now()))} CPU-ms")
        for number, page in enumerate(PAGES):
            whole = client.get(page)  # which also compiles its templates
            if sys.argv[1:]:
                Path(sys.argv[1], f"{count * GPUS_A_NODE}-{number}.html").write_bytes(whole.content)
            topic = Topic(page, ())
            frames = [render_frames([topic])[topic] for _ in range(3 if count < 1000 else 1)]
            frame = sorted(frames, key=lambda one: one.cost.cpu_seconds)[len(frames) // 2]
            size_kb, seconds = len(frame.as_text(0)) / 1000, frame.cost.cpu_seconds
            every = max(1, seconds + frame.cost.rest_seconds)
            print(f"  {page}: {1000 * seconds:.0f} CPU-ms, {size_kb:.0f} kB, a frame every {every:.1f} s")
        print(f"  a search: {cpu_ms(partial(client.get, '/search?q=sim-0'))} CPU-ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.pop("GPULSE_DATABASE_URL", None)
        os.environ["GPULSE_DATA_DIR"] = folder
        from gpulse.startup import open_database

        open_database()
        main()
