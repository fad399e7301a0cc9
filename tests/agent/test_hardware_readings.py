"""The kernel is played by files in a folder, and NVML by the stand-in library."""

import os
import time
from dataclasses import replace
from pathlib import Path

import pytest

from gpulse.agent import process_owners
from gpulse.agent.host import HostReader
from gpulse.agent.procfs import ProcFs
from gpulse.diagnosis import xids
from tests.agent.test_oom_kills import CONTAINER, CORE, NEIGHBOUR, ROOT, Kernel
from tests.support.nvml import MIB, UNKNOWN, card, error

SLURM = "/system.slice/slurmstepd.scope/job_4711/step_0/user/task_0"


@pytest.fixture
def kernel(tmp_path, nvml):
    kernel = Kernel(tmp_path, CONTAINER, version=2, kmsg=True)
    kernel.start(NEIGHBOUR, 1, "python", "train.py")
    kernel.write(kernel.roots.proc / f"{NEIGHBOUR}/cgroup", f"0::{SLURM}\n")
    kernel.write(kernel.roots.proc / f"{NEIGHBOUR}/status", "Uid:\t54321\t54321\n")
    nvml.set_gpus([card("GPU-a"), card("GPU-b", pci_bus_id="00000000:3B:00.0", processes=[(CORE, 9), (NEIGHBOUR, 9)])])
    return kernel


def log(kernel, *lines, age=0):
    for line in lines:
        sequence, microseconds = kernel.roots.kmsg.stat().st_size, max(0, round((time.monotonic() - age) * 1e6))
        kernel.write(kernel.roots.kmsg, f"4,{sequence},{microseconds},-;{line}\n", "a")


def xid_line(number, pid="'<unknown>'", name="<unknown>", rest="Ch 00000008"):
    return f"NVRM: Xid (PCI:0000:3b:00): {number}, pid={pid}, name={name}, {rest}"


def started(kernel, collector):
    agent = collector(roots=kernel.roots)
    agent.collect()
    return agent


def test_a_fault_told_many_times_by_both_sources_is_one_event_of_its_dead_owner(kernel, nvml, collector):
    agent = started(kernel, collector)
    kernel.end(NEIGHBOUR)
    log(kernel, xid_line(13), xid_line(13), xid_line(13, NEIGHBOUR, "pt_main_thread"))
    agent.collect()
    nvml.raise_xid(13, gpu=1)
    [event] = agent.collect().events
    assert (event.xid, event.gpu_uuid, event.owner.engine_id) == (13, "GPU-b", None)
    assert event.owner.description == f"python train.py (pid {NEIGHBOUR}, user 54321, Slurm job 4711)"


def test_two_programs_or_two_gpus_with_one_xid_are_not_one_fault(kernel, nvml, collector):
    agent = started(kernel, collector)
    log(kernel, xid_line(31, CORE, "python"), xid_line(31, 999, "brief"))
    nvml.raise_xid(31, gpu=0)
    report = agent.collect()
    assert [(event.gpu_uuid, event.owner and (event.owner.name, event.owner.engine_id)) for event in report.events] == [
        ("GPU-b", ("VLLM::EngineCore", report.engines[0].id)),
        ("GPU-b", ("brief", None)),
        ("GPU-a", None),
    ]


def test_an_old_line_keeps_its_time_and_its_id_and_blames_nobody_who_has_its_pid_now(kernel, collector, monkeypatch):
    monkeypatch.setattr("gpulse.agent.xids.OWNER_TTL_SECONDS", 5)
    log(kernel, xid_line(43, NEIGHBOUR, "earlier"), age=20)
    [first], [second] = (collector(roots=kernel.roots).collect().events for _ in range(2))
    assert first.at == pytest.approx(time.time() - 20, abs=8)
    assert (first.id, first.owner.name, first.owner.slurm_job) == (second.id, "earlier", None)


def test_each_spelling_in_the_kernel_log_is_read(kernel, collector):
    agent = started(kernel, collector)
    log(
        kernel,
        "NVRM: GPU at PCI:0000:3b:00: GPU-b",
        xid_line(79, rest="GPU has fallen off the bus."),
        "NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.",
        "NVRM: Xid (0009:01:00): 14, Channel 00000001",
        "NVRM: Xid (PCI:0000:18:00): 145, RLW_SRC_TRACK Nonfatal XC0 i0 Link 00",
        "NVRM: Xid (PCI:0000:18:00): 145, RLW_SRC_TRACK Fatal XC0 i0 Link 00",
        "nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 20034, Fatal, Link 48 LTSSM Fault Up",
        "nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 20034, Severity 1 Engine instance 48",
        "nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 12028, Non-fatal, Link 32 egress non-posted PRIV error",
    )
    assert sorted(
        (event.title, event.gpu_uuid or event.pci_address, event.explanation.side) for event in agent.collect().events
    ) == [
        ("SXid 12028", "0000:06:00", "notice"),
        ("SXid 20034", "0000:06:00", "hardware"),
        ("Xid 14", "0009:01:00", "notice"),
        ("Xid 145", "GPU-a", "hardware"),
        ("Xid 145", "GPU-a", "notice"),
        ("Xid 79", "GPU-b", "hardware"),
    ]


def test_a_flood_of_programs_faults_does_not_hide_the_gpus_own(kernel, collector):
    agent = started(kernel, collector)
    log(kernel, xid_line(48), *(xid_line(13, pid, "a") for pid in range(1000, 3500)))
    assert 48 in [event.xid for event in agent.collect().events]


def test_an_oom_kill_is_its_jobs_or_its_engines(kernel, collector):
    agent = started(kernel, collector)
    engine_id = agent.collect().engines[0].id
    kernel.oom_kill(300, "/slurm/uid_0/job_12/step_batch")
    kernel.oom_kill(ROOT)
    killed = [event.owner for event in agent.collect().events if event.kind == "oom-kill"]
    assert [(owner.user, owner.slurm_job, owner.container_id, owner.engine_id) for owner in killed] == [
        ("root", "12", None, None),
        ("root", None, "a" * 64, engine_id),
    ]


def test_a_slurm_job_is_also_read_from_the_environment_and_an_owner_is_forgotten(kernel, nvml, collector, monkeypatch):
    kernel.write(kernel.roots.proc / f"{CORE}/environ", "A=b\0SLURM_JOB_ID=88\0")
    agent = started(kernel, collector)
    assert [process.slurm_job for process in agent.collect().gpus[1].processes] == ["88", "4711"]
    monkeypatch.setattr(process_owners, "OWNER_TTL_SECONDS", 0)
    kernel.end(NEIGHBOUR)
    agent.collect()
    log(kernel, xid_line(31, NEIGHBOUR, "another"))
    assert [event.owner.slurm_job for event in agent.collect().events] == [None]


@pytest.mark.parametrize("without", [(), ("nvmlDeviceGetGpuFabricInfoV",)])
def test_the_fabric_and_the_licence_are_read_only_where_there_is_one(install_nvml, collector, without):
    fabrics = [card(fabric=fabric) for fabric in (None, (0, 0), (1, 0), (2, 0), (3, 0), (3, UNKNOWN))]
    guests = [card(licensed=False), *(card(vgpu=True, licensed=state) for state in (None, False, True))]
    install_nvml(without=without).set_gpus([*fabrics, *guests, card(fault=error(UNKNOWN))])
    gpus = collector().collect().gpus
    assert [gpu.fabric_state for gpu in gpus[:6]] == [None, None, "not-started", "in-progress", "ready", "failed"]
    assert [gpu.vgpu_licensed for gpu in gpus[6:10]] == [None, None, False, True]
    assert gpus[10].nvml_error == UNKNOWN


def test_infiniband_ports_are_read_without_virtual_functions(kernel, tmp_path, collector):
    agent = collector(roots=replace(kernel.roots, infiniband=tmp_path / "ib"))
    assert agent.collect().host.infiniband is None
    for device, state, physical in (("mlx5_0", "4: ACTIVE", "5: LinkUp"), ("mlx5_1", "1: DOWN", ""), ("vf", "", "")):
        kernel.write(tmp_path / f"ib/{device}/ports/1/state", f"{state}\n")
        kernel.write(tmp_path / f"ib/{device}/ports/1/phys_state", f"{physical}\n")
    kernel.write(tmp_path / "ib/vf/device/physfn", "")
    ports = [(port.name, port.state, port.physical_state) for port in agent.collect().host.infiniband]
    assert ports == [("mlx5_0/1", "ACTIVE", "LinkUp"), ("mlx5_1/1", "DOWN", None)]


@pytest.mark.parametrize(
    ("mount", "in_container", "read_only"),
    [("ro - ext4 /dev/a rw", False, False), ("ro - ext4 /dev/a ro", False, True), ("rw - overlay o rw,x", True, False)],
)
def test_the_agent_knows_its_uptime_its_container_and_a_read_only_disk(tmp_path, mount, in_container, read_only):
    device = Path("/").stat().st_dev
    (tmp_path / "self").mkdir()
    (tmp_path / "self/mountinfo").write_text(f"2 1 {os.major(device)}:{os.minor(device)} / / {mount}\n")
    (tmp_path / "uptime").write_text("93.51 700.00\n")
    host = HostReader(ProcFs(tmp_path), tmp_path / "ib", 5).read()
    assert (host.uptime_seconds, host.in_container, host.disks[0].read_only) == (93, in_container, read_only)


def test_a_gpu_that_is_gone_when_the_driver_starts_has_fallen_off_the_bus(kernel, collector):
    agent = started(kernel, collector)
    lines = ["The NVIDIA GPU 0000:3b:00.0", "(PCI ID: 10de:2330) installed in this system has"]
    log(kernel, "\\x0a".join(f"NVRM: {line}" for line in [*lines, "fallen off the bus and is not responding."]))
    [event] = agent.collect().events
    assert (event.xid, event.gpu_uuid, "\\" in event.line) == (79, "GPU-b", False)


@pytest.mark.parametrize(
    ("numbers", "side"),
    [((46, 110, 151, 155, 156), "hardware"), ((93, 106, 121, 137, 141, 157), "notice"), ((39, 68, 134), "unclear")],
)
def test_an_xid_is_as_grave_as_nvidias_action_for_it(numbers, side):
    assert {xids.explain(number).side for number in numbers} == {side}
    assert xids.explain(999) not in map(xids.explain, numbers)


@pytest.mark.parametrize(("has_step", "job"), [(True, "4711"), (False, "sEKNKTV3WPV500")])
def test_a_job_whose_cgroup_is_named_by_its_sluid_is_known(kernel, collector, has_step, job):
    step = "/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0"
    kernel.write(kernel.roots.proc / f"{NEIGHBOUR}/cgroup", f"0::{step}/user/task_0\n")
    if has_step:
        kernel.start(77, 1, "slurmstepd: [4711.0]")
        stat = kernel.roots.proc / "77/stat"
        kernel.write(stat, f"77 (slurmstepd){stat.read_text().rpartition(')')[2]}")
        kernel.write(kernel.roots.proc / "77/cgroup", f"0::{step}/slurm\n")
    agent = started(kernel, collector)
    log(kernel, f"oom-kill:task_memcg={step}/user/task_0,task=prep,pid=88", "Killed process 88 (prep) total-vm:1kB")
    report = agent.collect()
    assert (report.events[0].owner.slurm_job, report.gpus[1].processes[1].slurm_job) == (job, job)


@pytest.mark.parametrize(
    ("version", "without"), [("535.54.03", ["nvmlDeviceGetRunningProcessDetailList"]), ("535.104.05", [])]
)
def test_processes_are_read_in_each_drivers_layout_and_no_bytes_means_unknown(
    install_nvml, collector, version, without
):
    nvml = install_nvml(without=without)
    nvml.set_driver(version)
    nvml.set_gpus([card(processes=[(400001, 1), (400002, 2), (400003, 0)])])
    processes = collector().collect().gpus[0].processes
    assert [(process.pid, process.memory_used_bytes) for process in processes] == [
        (400001, MIB),
        (400002, 2 * MIB),
        (400003, None),
    ]


def test_nvlink_errors_are_read_from_the_fields_of_each_generation(nvml, collector):
    links = [(1, None), (1, None)]
    hopper = card(nvlinks=links) | {"field_161_0": 0, "field_161_1": 2, "field_163_1": 3}
    blackwell = card(nvlinks=links) | {"field_208_0": 4, "field_215_0": 1, "field_215_1": 0}
    nvml.set_gpus([hopper, blackwell, card(nvlinks=[(1, 7)]), card(nvlinks=links)])
    errors = [[link.errors for link in gpu.nvlinks] for gpu in collector().collect().gpus]
    assert errors == [[0, 5], [5, 0], [7], [None, None]]
