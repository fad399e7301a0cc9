import pytest

from gpulse.clients.platforms.base import MAX_LOG_LINES, InstancePhase
from tests.support.kubernetes import CUDA_OOM, LOADING, NO_FREE_MEMORY, PROBE, STARTED, stamp

LIVENESS = PROBE | {"initialDelaySeconds": 60, "periodSeconds": 10, "failureThreshold": 3}


def phase(cluster, after=0):
    return cluster.read(after).instances[0].phase


def killing(cluster, kind="liveness", at=None):
    message = f"Container vllm failed {kind} probe, will be restarted"
    event = {"involvedObject": {"name": "chat-0"}, "message": message, "lastTimestamp": at or stamp(cluster.now)}
    cluster.lists["events"].append(event)


def test_an_end_is_told_once_as_it_moves_through_the_status(cluster):
    pod = cluster.pod()
    cluster.logs["chat-0"] = CUDA_OOM
    cluster.read()
    pod.exit()
    [ended] = cluster.read(after=5).terminations
    assert (ended.how, ended.was_ready) == ("the container vllm of chat-0 exited with status 1", True)
    assert "CUDA out of memory" in ended.log_lines[-1]
    for step in (pod.wait, pod.start):
        step()
        assert cluster.read(after=5).terminations == []
    assert len([query for query in cluster.asked("log") if "tailLines" in query]) == 1


@pytest.mark.parametrize("noise", ["  File 'core.py', in run\n" * 3000, f"{'x' * 3000}\n" * 900], ids=["long", "wide"])
def test_the_root_cause_and_the_last_line_are_kept_however_far_apart(cluster, noise):
    cluster.pod().restart()
    cluster.logs["chat-0/previous"] = f"{NO_FREE_MEMORY}{noise}RuntimeError: Engine core initialization failed.\n"
    lines = cluster.read().terminations[0].log_lines
    assert len(lines) <= MAX_LOG_LINES
    assert any("Free memory on device" in line for line in lines) and "initialization failed" in lines[-1]


def test_a_log_that_was_not_there_is_asked_for_again_but_not_for_ever(cluster):
    cluster.pod("a").restart(), cluster.pod("b").restart()
    cluster.logs["b/previous"] = "unable to retrieve container logs for containerd://b"
    first = cluster.read().terminations
    assert [termination.log_lines for termination in first] == [[], []]
    cluster.logs["a/previous"] = NO_FREE_MEMORY
    again = cluster.read(after=5).terminations[0]
    assert again.id == first[0].id and again.log_lines
    for _ in range(4):
        cluster.read(after=5)
    assert len(cluster.asked("log")) == 2 + 3


def test_the_status_message_stands_in_for_a_log(cluster):
    cluster.pod().restart(message=NO_FREE_MEMORY)
    assert "Free memory" in cluster.read().terminations[0].log_lines[-1]


def is_recovering(cluster, after):
    [instance] = cluster.read(after=after).instances
    assert instance.phase == InstancePhase.READY
    return instance.is_recovering


def test_a_loop_lasts_through_its_attempts_until_one_has_been_ready_for_a_while(cluster):
    pod = cluster.pod(age=40).start(40).exit().wait()
    cluster.logs["chat-0/previous"] = NO_FREE_MEMORY
    assert phase(cluster) == InstancePhase.CRASH_LOOPING
    pod.start()
    assert phase(cluster, after=200) == InstancePhase.CRASH_LOOPING
    pod.ready()
    assert [is_recovering(cluster, after=20), is_recovering(cluster, after=20)] == [True, False]


def test_a_slow_loop_is_found_from_its_restart_count_though_it_always_shows_as_ready(cluster):
    pod, readings = cluster.pod(age=0, readinessProbe=None), []
    for _ in range(4):
        readings.append(is_recovering(cluster, after=240))
        pod.restart().ready()
    assert readings == [False, False, False, True]
    assert not is_recovering(cluster, after=400)


def test_restarts_of_long_ago_make_no_loop(cluster):
    pod = cluster.pod(age=86400)
    pod.state["restartCount"] = 9
    pod.restart()
    assert phase(cluster) == InstancePhase.STARTING


def test_a_loop_is_over_once_the_pod_has_another_template_or_has_run_for_long(cluster):
    cluster.pod(labels={"controller-revision-hash": "1"}).exit().wait()
    cluster.read()
    cluster.pods.clear()
    pod = cluster.pod(labels={"controller-revision-hash": "2"}, age=0).start()
    assert phase(cluster, after=10) == InstancePhase.STARTING
    pod.exit().wait()
    cluster.read()
    pod.start()
    assert [phase(cluster, after=1000), phase(cluster, after=1000)] == [
        InstancePhase.CRASH_LOOPING,
        InstancePhase.STARTING,
    ]


def test_a_restart_whose_last_state_is_gone_still_counts(cluster):
    pod = cluster.pod()
    cluster.read()
    del pod.restart().state["lastState"]
    assert cluster.read(after=10).terminations[0].how == "the container vllm of chat-0 was restarted"


def test_a_container_that_was_stopped_for_an_eviction_is_the_same_termination(cluster):
    pod = cluster.pod().exit(137)
    [first] = cluster.read().terminations
    pod["status"].update(phase="Failed", reason="Evicted")
    [second] = cluster.read(after=5).terminations
    assert (second.id, second.trouble.cause) == (first.id, "evicted")


def test_an_init_container_that_fails_is_named_with_its_log(cluster):
    pod = cluster.pod().wait("PodInitializing")
    pod["spec"]["initContainers"] = [{"name": "done"}, {"name": "fetch"}]
    pod["status"]["initContainerStatuses"] = [
        {"name": "done", "state": {"terminated": {"exitCode": 0}}},
        {
            "name": "fetch",
            "restartCount": 3,
            "state": {"waiting": {"reason": "CrashLoopBackOff"}},
            "lastState": {"terminated": {"exitCode": 1}},
        },
    ]
    snapshot = cluster.read()
    assert (snapshot.instances[0].phase, snapshot.instances[0].restarts) == (InstancePhase.CRASH_LOOPING, 3)
    assert "the init container fetch" in snapshot.terminations[0].how
    assert cluster.asked("log")[0]["container"] == "fetch"


def test_an_eviction_is_one_termination_and_no_replica(cluster):
    cluster.pod().evict()
    snapshot = cluster.read()
    [ended] = snapshot.terminations
    assert (snapshot.instances, ended.trouble.cause, ended.is_oom_kill) == ([], "evicted", False)
    assert "ephemeral-storage" in ended.trouble.fix
    assert cluster.read(after=10).terminations == []


def test_an_event_names_the_probe_that_killed_a_loading_model(cluster):
    cluster.pod(livenessProbe=LIVENESS).start(120).restart(137)
    killing(cluster)
    [ended] = cluster.read().terminations
    assert (ended.trouble.cause, ended.is_oom_kill) == ("probe-killed-startup", False)
    assert (ended.trouble.figures["allowed_seconds"], ended.trouble.figures["ran_seconds"]) == (90, 120)
    assert ended.trouble.snippet.startswith("startupProbe:\n  httpGet: {path: /health, port: 8000}")


@pytest.mark.parametrize(
    ("ran", "code", "reason", "log", "is_probe"),
    [
        (120, 137, "Error", LOADING, True),
        (85, 0, "Completed", LOADING, True),
        (90, 1, "Error", f"{LOADING}KeyboardInterrupt: terminated\n", True),
        (120, 137, "OOMKilled", LOADING, False),
        (120, 137, "Error", STARTED, False),
        (120, 137, "Error", NO_FREE_MEMORY, False),
        (120, 1, "Error", LOADING, False),
        (20, 137, "Error", LOADING, False),
        (900, 137, "Error", LOADING, False),
    ],
)
def test_without_events_a_probe_is_blamed_only_where_all_fits(cluster, ran, code, reason, log, is_probe):
    cluster.pod(livenessProbe=LIVENESS).start(ran).restart(code, reason)
    cluster.logs["chat-0/previous"] = log
    [ended] = cluster.read().terminations
    assert (ended.trouble is not None, ended.is_oom_kill) == (is_probe, reason == "OOMKilled")


def test_a_startup_probe_that_is_too_short_is_lengthened(cluster):
    cluster.pod(livenessProbe=PROBE, startupProbe=PROBE | {"failureThreshold": 90}).start(930).restart(137)
    trouble = cluster.read().terminations[0].trouble
    assert "startup probe" in trouble.summary and "failureThreshold: 180" in trouble.snippet


def test_a_liveness_kill_after_start_up_is_told_apart_and_an_old_event_is_ignored(cluster):
    pod = cluster.pod(livenessProbe=LIVENESS).restart(137)
    killing(cluster, at="2020-01-01T00:00:00Z")
    assert cluster.read().terminations[0].trouble is None
    pod.ready()
    cluster.read(after=600)
    pod.restart(137)
    killing(cluster)
    assert cluster.read().terminations[0].trouble.cause == "liveness-probe-failed"
