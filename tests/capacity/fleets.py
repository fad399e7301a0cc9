"""A fleet of empty GPUs and endpoints on them, for the tests of allocation, placement and cost."""

from dataclasses import replace
from datetime import timedelta

from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity.allocation.classify import classify_gpus
from gpulse.protocol import report as schema
from tests.support.rig import gpu, process


def node_with(rig, count, host="gpu-1", **fields):
    node = rig.node(host)
    node.gpus = [gpu(f"GPU-{host}-{n}", **{"compute_capability": "9.0"} | fields) for n in range(count)]
    return node


def put(node, index, *processes, **fields):
    before = node.gpus[index]
    everyone = [*(before.processes or []), *processes]
    used = sum(gpu_process.memory_used_bytes for gpu_process in everyone)
    node.gpus[index] = replace(before, **{"processes": everyone, "memory_used_bytes": used} | fields)


def serve(rig, node, indexes, name="chat", *, gib=72, utilization=0.9, flags=None, facts=None, rate=0, **settings):
    port = 8000 + len(rig.servers)
    engine = node.launch(utilization, port, flags={"tensor-parallel-size": str(len(indexes))} | (flags or {}))
    for index in indexes:
        put(node, index, process(gib, engine, pid=engine.pid * 10 + index))
    server = rig.endpoint(name, f"http://{node.name}:{port}", **settings)
    server.tokens_per_second = rate
    if facts:
        node.send(node.report(launch_facts=[schema.LaunchFacts(engine_id=engine.id, **facts)]))
    return server


def report_with(node, **fields):
    plain = node.report
    node.report = lambda **more: plain(**fields | more)


def classified(rig, idle_after_seconds=30):
    return classify_gpus(load_snapshot(rig.now), timedelta(seconds=idle_after_seconds))


def uses(rig, idle_after_seconds=30):
    return [gpu.use.value for gpu in classified(rig, idle_after_seconds)]
