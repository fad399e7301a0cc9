import pytest

from gpulse.clients.platforms.base import InstancePhase
from tests.support.kubernetes import CUDA_OOM, NCCL_ECHO, NO_FREE_MEMORY

LWS = "leaderworkerset.sigs.k8s.io"


def leader_and_workers(cluster, group=0, size=3, age=3600):
    pods = []
    for rank in range(size):
        labels = {f"{LWS}/name": "big", f"{LWS}/group-index": str(group), f"{LWS}/worker-index": str(rank)}
        pods.append(cluster.pod(f"big-{group}" + f"-{rank}" * bool(rank), labels, age=age))
        pods[-1]["metadata"]["annotations"] = {f"{LWS}/size": str(size)}
        pods[-1]["status"]["podIP"] = f"127.0.{group}.{rank + 1}"
    return pods


def members(snapshot):
    return {instance.key: [member.name for member in instance.members] for instance in snapshot.instances}


@pytest.mark.parametrize("selector", ["app=chat", f"{LWS}/worker-index=0"])
def test_a_leader_worker_group_is_one_replica_whose_leader_is_probed(cluster, selector):
    leader_and_workers(cluster, 0), leader_and_workers(cluster, 1, size=2)
    cluster.pods.reverse()
    snapshot = cluster.read(selector=selector)
    assert members(snapshot) == {"big-0": ["big-0", "big-0-1", "big-0-2"], "big-1": ["big-1", "big-1-1"]}
    assert [instance.url for instance in snapshot.instances] == ["http://127.0.0.1:8000", "http://127.0.1.1:8000"]


def test_a_ray_cluster_is_one_replica_that_a_spare_worker_does_not_hold_up(cluster):
    for name, kind in (("a-worker", "worker"), ("head", "head"), ("spare", "worker")):
        pod = cluster.pod(name, {"ray.io/cluster": "llm", "ray.io/node-type": kind}, [], image="rayproject/ray-llm")
    pod.unschedulable()
    ports = [{"name": "gcs-server", "containerPort": 6379}, {"name": "serve", "containerPort": 8001}]
    cluster.pods[1].container.update(ports=ports, args=["ray start --head --port=6379"])
    snapshot = cluster.read()
    assert members(snapshot) == {"llm": ["head", "a-worker", "spare"]}
    assert (snapshot.instances[0].phase, snapshot.instances[0].url) == (InstancePhase.READY, "http://127.0.0.1:8001")


def test_ranks_are_grouped_by_their_master_address(cluster):
    for master in ("east", "west"):
        flags = ["m", "--nnodes=2", f"--master-addr={master}.svc"]
        cluster.pod(f"{master}-x", args=[*flags, "--node-rank=1", "--headless"])
        cluster.pod(f"{master}-y", args=[*flags, "--node-rank=0"])
    assert members(cluster.read()) == {"east-y": ["east-y", "east-x"], "west-y": ["west-y", "west-x"]}


@pytest.mark.parametrize("headless", [[], ["--headless"]])
def test_ranks_of_a_stateful_set_are_grouped_by_their_numbers(cluster, headless):
    for number in range(4):
        cluster.pod(f"s-{number}", args=["m", "--nnodes=2", "--node-rank=$(INDEX)", *headless]).owned_by("StatefulSet")
    snapshot = cluster.read()
    assert members(snapshot) == {"s-0": ["s-0", "s-1"], "s-2": ["s-2", "s-3"]}
    assert all(instance.url for instance in snapshot.instances)


def test_a_headless_worker_is_never_probed_as_a_replica(cluster):
    cluster.pod("worker", args=["m", "--headless"])
    [one] = cluster.read().instances
    assert (one.phase, one.url, one.trouble.cause) == (InstancePhase.BLOCKED, None, "rank-missing")


def test_a_worker_that_cannot_be_placed_is_named(cluster):
    leader, _, worker = leader_and_workers(cluster)
    leader.start(), worker.unschedulable()
    assert cluster.read().instances[0].trouble.summary.startswith("big-0-2 (rank 2): no node has a free GPU")


@pytest.mark.parametrize("leader_ago", [2, 12], ids=["leader-last", "leader-first"])
def test_the_rank_that_failed_is_named_and_not_the_one_that_echoes_it(cluster, leader_ago):
    leader, _, worker = leader_and_workers(cluster)
    leader.restart(ago=leader_ago), worker.restart(ago=10)
    cluster.logs |= {"big-0/previous": NCCL_ECHO, "big-0-2/previous": CUDA_OOM}
    [ended] = cluster.read().terminations
    assert ended.instance == "big-0" and "big-0-2 (rank 2) exited" in ended.how and "took big-0 with it" in ended.how
    assert "CUDA out of memory" in ended.log_lines[-1]


def test_an_echo_that_comes_minutes_later_is_the_same_failure(cluster):
    leader, worker, _ = leader_and_workers(cluster)
    cluster.logs |= {"big-0/previous": NCCL_ECHO, "big-0-1/previous": CUDA_OOM}
    worker.restart()
    assert len(cluster.read().terminations) == 1
    cluster.read(after=590)
    leader.restart()
    assert cluster.read(after=10).terminations == []


def test_a_culprit_that_ends_after_its_echo_takes_over_the_termination(cluster):
    leader, worker, _ = leader_and_workers(cluster)
    cluster.logs |= {"big-0/previous": NCCL_ECHO, "big-0-1/previous": CUDA_OOM}
    leader.restart()
    [first] = cluster.read().terminations
    worker.restart()
    [second] = cluster.read(after=10).terminations
    assert first.id == second.id and "big-0-1 (rank 1)" in second.how


def test_a_group_that_is_made_again_at_every_failure_is_in_a_loop(cluster):
    cluster.logs["big-0-1/previous"] = NO_FREE_MEMORY
    for _ in range(3):
        leader, worker = leader_and_workers(cluster, size=2, age=0)
        leader.start()
        cluster.read(after=60)
        worker.restart().delete(), leader.delete().exit(137)
        snapshot = cluster.read(after=5)
        assert snapshot.instances[0].phase == InstancePhase.DRAINING and "rank 1" in snapshot.terminations[0].how
        cluster.pods.clear()
        cluster.read(after=30)
    leader_and_workers(cluster, size=2, age=0)[0].start()
    assert cluster.read().instances[0].phase == InstancePhase.CRASH_LOOPING
