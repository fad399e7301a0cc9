import pytest

from gpulse.common.sizes import GIB
from gpulse.protocol.report import MigDevice
from tests.support.rig import gpu, process

NOTEBOOK = process(12, name="python jupyter", pid=7, user="research")
VGPU = {"total_mib": 24576, "reserved_mib": 2949}


@pytest.fixture
def node(rig):
    return rig.node()


def test_a_neighbour_opens_it_after_pending_and_leaving_resolves_it(rig, node):
    own = process(66, node.launch(0.9))
    node.gpus = [gpu(processes=[own, NOTEBOOK])]
    rig.endpoint()
    rig.run(25)
    assert rig.open() == []
    rig.run(15)
    [incident] = rig.open()
    assert (incident.cause, incident.endpoint, incident.node, incident.gpu) == (
        "will-not-restart",
        "chat",
        "gpu-1",
        "GPU-0",
    )
    assert "python jupyter (pid 7, user research) holds 12.0 GiB." in incident.evidence
    node.gpus = [gpu(processes=[own])]
    rig.run(10)
    assert rig.open() == []


def test_a_neighbour_that_comes_and_goes_within_pending_opens_nothing(rig, node):
    own = process(66, node.launch(0.9))
    for visitors in [[NOTEBOOK], []] * 4:
        node.gpus = [gpu(processes=[own, *visitors])]
        rig.run(20)
    assert rig.ever() == []


def test_every_process_of_the_engines_own_tree_is_its_own(rig, node):
    engine = node.launch()
    node.gpus = [gpu(processes=[process(60, engine), process(13, engine, "vllm", pid=100)])]
    rig.run(60)
    assert rig.ever() == []


def test_an_engine_on_many_cards_is_one_incident_for_the_card_that_allows_least(rig, node):
    own = process(60, node.launch(0.9))
    node.gpus = [gpu("GPU-0", [own, NOTEBOOK]), gpu("GPU-1", [own, process(18, pid=8)]), gpu("GPU-2", [own])]
    rig.run(40)
    assert [(incident.gpu, incident.endpoint) for incident in rig.open()] == [("GPU-1", None)]


def test_two_engines_that_overcommit_a_card_are_one_incident(rig, node):
    node.gpus = [gpu(processes=[process(45, node.launch(0.6)), process(30, node.launch(0.6, port=8001, age=60))])]
    rig.run(40)
    assert rig.ever() == [("memory-mismatch", "overcommitted")]


def test_restarting_either_of_two_overcommitted_engines_is_the_same_incident(rig, node):
    engines = [node.launch(0.6), node.launch(0.6, port=8001, age=60)]
    for index in (0, 1, 0):
        node.gpus = [gpu(processes=[process(35, engine) for engine in engines])]
        rig.run(40)
        node.end(engines[index])
        engines[index] = node.launch(0.6, port=8000 + index, age=0)
    assert [entry for entry in rig.ever() if entry[0] == "memory-mismatch"] == [("memory-mismatch", "overcommitted")]


def test_it_resolves_once_the_endpoint_is_served_from_where_no_agent_sees(rig, node):
    engine = node.launch(0.9)
    node.gpus = [gpu(processes=[process(19, engine)], **VGPU)]
    rig.endpoint()
    rig.run(40)
    node.end(engine)
    rig.run(700, step=20)
    assert (rig.open(), rig.ever()[0][1]) == ([], "reserved-memory")


def test_it_stays_open_across_the_restart_and_resolves_when_the_new_launch_is_sound(rig, node):
    engine = node.launch(0.9)
    node.gpus = [gpu(processes=[process(66, engine), NOTEBOOK])]
    rig.run(40)
    [incident] = rig.open()
    node.end(engine)
    node.gpus = [gpu(processes=[NOTEBOOK])]
    rig.run(60)
    assert rig.open("memory-mismatch") == [incident]
    node.gpus = [gpu(processes=[process(65, node.launch(incident.figures["safe_utilization"], age=0)), NOTEBOOK])]
    rig.run(10)
    assert rig.open("memory-mismatch") == []


@pytest.mark.parametrize("loss", ["process list", "process memory", "reports"])
def test_missing_data_does_not_resolve_it(rig, node, loss):
    engine = node.launch(0.9)
    node.gpus = [gpu(processes=[process(66, engine), NOTEBOOK])]
    rig.run(40)
    processes = None if loss == "process list" else [process(None, engine), process(None, pid=7)]
    node.gpus, node.is_reporting = [gpu(processes=processes, memory_used_bytes=78 * GIB)], loss != "reports"
    rig.run(120)
    assert len(rig.open("memory-mismatch")) == 1


def test_the_version_and_setting_can_come_from_the_server_when_the_agent_cannot_see_them(rig, node):
    node.gpus = [gpu(processes=[process(66, node.launch(version=None, flags_complete=False)), NOTEBOOK])]
    rig.run(60)
    assert rig.ever() == []
    rig.endpoint().metrics_fields = {"memory_utilization": 0.9}
    rig.run(40)
    assert "0.9 (its metrics)" in rig.open()[0].evidence[-1]


def test_the_running_process_is_believed_over_an_outdated_launch_setting(rig, node):
    node.gpus = [gpu(processes=[process(73, node.launch())])]
    rig.endpoint(launch="vllm serve org/model --gpu-memory-utilization 0.99")
    rig.run(60)
    assert rig.ever() == []


def test_a_launch_setting_alone_is_judged_against_the_card_but_not_against_its_processes(rig, node):
    node.gpus = [gpu(processes=[process(20)], **VGPU)]
    rig.endpoint(node="gpu-1", launch="vllm serve org/model --gpu-memory-utilization 0.9")
    rig.run(40)
    [incident] = rig.open()
    assert (incident.cause, incident.figures["safe_utilization"]) == ("reserved-memory", 0.78)
    rig.endpoint(node="gpu-1", launch="vllm serve org/model --gpu-memory-utilization 0.78")
    rig.run(10)
    assert rig.open() == []


def test_correcting_a_setting_resolves_it_even_where_memory_cannot_be_attributed(rig, node):
    node.gpus = [gpu(processes=None)]
    for setting, causes in ((0.98, ["low-headroom"]), (0.9, [])):
        rig.endpoint(node="gpu-1", launch=f"--gpu-memory-utilization {setting}")
        rig.run(40)
        assert [incident.cause for incident in rig.open()] == causes


def test_the_change_is_written_in_the_endpoints_form(rig, node):
    node.gpus = [gpu(processes=[process(19, node.launch(0.9))], **VGPU)]
    rig.endpoint(fixes_as="ray")
    rig.run(40)
    assert rig.open()[0].snippet == "engine_kwargs: {gpu_memory_utilization: 0.78}"


def test_the_guideline_is_read_from_the_settings(rig, node):
    rig.configure(pending="0s", headroom_percent="5%")
    node.gpus = [gpu(processes=[process(19, node.launch(0.9))], **VGPU)]
    rig.run(5)
    assert rig.open()[0].figures["safe_utilization"] == 0.83


def test_each_mig_slice_is_a_card_of_its_own(rig, node):
    slices = [
        MigDevice(uuid=f"MIG-{n}", gpu_instance_id=n, memory_total_bytes=39 * GIB, memory_used_bytes=36 * GIB)
        for n in (1, 2)
    ]
    engines = [process(36, node.launch(port=8000 + n), mig_uuid=f"MIG-{n}") for n in (1, 2)]
    node.gpus = [gpu(processes=engines, mig_enabled=True, mig_devices=slices)]
    rig.run(40)
    assert rig.ever() == []
    node.gpus = [gpu(processes=[*engines, process(3, pid=9, mig_uuid="MIG-2")], mig_enabled=True, mig_devices=slices)]
    rig.run(40)
    assert ["GPU 0 MIG 2" in incident.summary for incident in rig.open()] == [True]
