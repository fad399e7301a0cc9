import json
from dataclasses import replace

import pytest

from gpulse.agent.procfs import HostPaths, Process, ProcFs
from gpulse.agent.schedulers import scontrol
from gpulse.agent.schedulers.reader import SchedulerReader
from gpulse.protocol.report import Gpu, MigDevice

LIVING, ENDED = "11111111-2222-3333-4444-555555555555", "aaaaaaaa-2222-3333-4444-555555555555"
GPUS = [Gpu(uuid=f"GPU-{n}", index=n, pci_bus_id=f"00000000:0{n}:00.0") for n in range(4)]
NODE = "NodeName=gpu03 Gres=gpu:a100:4(S:0-1) GresDrain=N/A GresUsed={} NodeAddr=gpu03 State={} Weight=1"
JOB = (
    "JobId=12 UserId=ana(1000) JOB_GRES=gpu:a100:3 Nodes=gpu[01-02] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:1(IDX:3)"
    " Nodes=big1,gpu[03,07] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:2(IDX:0,2) MinCPUsNode=1"
)


class Machine:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        self.reader = SchedulerReader(
            ProcFs(folder / "proc"), HostPaths(kubelet=folder / "kubelet", pod_logs=folder / "pods")
        )

    def write(self, path, text=""):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text)

    def start(self, pid, command, *arguments, cgroup=""):
        self.processes[pid] = Process(pid, 1, pid, 5, command, False, arguments)
        self.write(f"proc/{pid}/cgroup", cgroup)

    def checkpoint(self, *entries):
        listed = [{"PodUID": pod, "ResourceName": name, "DeviceIDs": devices} for pod, name, devices in entries]
        self.write(
            "kubelet/device-plugins/kubelet_internal_checkpoint", json.dumps({"Data": {"PodDeviceEntries": listed}})
        )

    def holders(self, gpus=GPUS):
        found = self.reader.with_allocations(gpus, self.processes)
        return {
            gpu.index: [(allocation.holder, allocation.user or allocation.mig_uuid) for allocation in gpu.allocations]
            for gpu in found
            if gpu.allocations
        }

    @property
    def doubt(self):
        return self.reader.schedulers[0].doubt


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def slurm(machine, monkeypatch):
    answers = {"job": JOB, "asked": []}
    monkeypatch.setattr(scontrol, "show", lambda kind, name: answers["asked"].append(name) or answers.get(kind))
    machine.start(50, "slurmd", "slurmd", "-N", "gpu03")
    return answers


def test_the_checkpoint_gives_gpus_slices_and_shares_to_living_pods_only(machine):
    machine.start(10, "kubelet")
    machine.start(11, "pause", cgroup=f"0::/kubepods.slice/kubepods-pod{LIVING.replace('-', '_')}.slice/cri-1.scope")
    machine.write(f"pods/lab_notebook-0_{LIVING}/main")
    machine.checkpoint(
        (LIVING, "nvidia.com/gpu", {"0": ["GPU-0"], "1": ["GPU-1::0", "GPU-1::3"]}),
        (LIVING, "nvidia.com/mig-1g.10gb", ["MIG-a"]),
        (LIVING, "rdma/hca", {"-1": ["7"]}),
        (ENDED, "nvidia.com/gpu", {"0": ["GPU-2"]}),
    )
    gpus = [*GPUS[:3], replace(GPUS[3], mig_devices=[MigDevice(uuid="MIG-a")])]
    pod = "lab/notebook-0"
    assert (machine.holders(gpus), machine.doubt) == ({0: [(pod, None)], 1: [(pod, None)], 3: [(pod, "MIG-a")]}, None)
    machine.holders()
    assert "cannot match" in machine.doubt


def test_an_entry_stands_where_the_hosts_processes_are_out_of_sight_but_not_after_the_kubelet_is_gone(machine):
    machine.checkpoint((ENDED, "nvidia.com/gpu", ["GPU-2"]))
    assert machine.holders() == {2: [(ENDED, None)]}
    machine.start(2, "kthreadd")
    assert (machine.holders(), machine.reader.schedulers) == ({}, None)


@pytest.mark.parametrize("text", [None, "", "{", "[]", '{"Data": {"PodDeviceEntries": [3]}}'])
def test_a_checkpoint_that_cannot_be_read_is_a_doubt(machine, text):
    machine.start(10, "k3s-agent")
    if text is not None:
        machine.write("kubelet/device-plugins/kubelet_internal_checkpoint", text)
    assert (machine.holders(), "cannot read" in machine.doubt) == ({}, True)


def test_slurm_names_each_gpus_job_and_is_asked_again_only_when_the_jobs_change(machine, slurm):
    slurm["node"] = NODE.format("gpu:a100:3(IDX:0-2),shard:0", "MIXED")
    machine.start(51, "slurmstepd", "slurmstepd: [12.batch]")
    assert machine.holders() == machine.holders() == {0: [("12", "ana")], 1: [(None, None)], 2: [("12", "ana")]}
    assert (slurm["asked"], machine.doubt) == (["gpu03", "12"], None)
    slurm["node"] = NODE.format("gpu:(null):0(IDX:N/A)", "IDLE")
    del machine.processes[51]
    assert (machine.holders(), machine.doubt) == ({}, None)


@pytest.mark.parametrize(
    ("answer", "doubt"),
    [
        (None, "no response"),
        (NODE.format("gpu:a100:0(IDX:N/A)", "IDLE+DRAIN"), "as DRAIN"),
        (NODE.format("gpu:2", "MIXED"), "cannot tell which"),
        (NODE.format("gpu:a100:0(IDX:N/A),shard:a100:2(2/8,0/8,0/8,0/8)", "MIXED"), "cannot tell which"),
        (NODE.format("gpu:a100:1(IDX:0)", "MIXED"), "cannot tell which"),
    ],
)
def test_what_slurm_does_not_say_exactly_is_a_doubt(machine, slurm, answer, doubt):
    slurm["node"] = answer
    for index, minor in enumerate((1, 0, 2, 3)):
        machine.write(f"proc/driver/nvidia/gpus/0000:0{index}:00.0/information", f"Device Minor: \t {minor}\n")
    assert (machine.holders(), doubt in machine.doubt) == ({}, True)


def test_a_report_carries_the_allocation_of_an_empty_gpu(machine, nvml, collector, only_our_processes, tmp_path):
    agent = collector(roots=HostPaths(cgroup=tmp_path / "cgroup", kmsg=tmp_path / "kmsg", kubelet=tmp_path / "kubelet"))
    before = agent.collect()
    machine.checkpoint((LIVING, "nvidia.com/gpu", [before.gpus[0].uuid]))
    after = agent.collect()
    assert (before.schedulers, before.gpus[0].allocations) == (None, None)
    assert ([scheduler.name for scheduler in after.schedulers], after.gpus[0].allocations[0].holder) == (
        ["kubernetes"],
        LIVING,
    )


def test_gkes_device_ids_name_device_files_whose_order_need_not_be_nvmls(machine):
    gpus = [Gpu(uuid=f"GPU-{index}", index=index, pci_bus_id=f"00000000:0{index}:00.0") for index in range(3)]
    gpus[2] = replace(gpus[2], mig_devices=[MigDevice(uuid=f"MIG-{id}", gpu_instance_id=id) for id in (7, 8)])
    machine.start(10, "kubelet")
    machine.checkpoint(("a", "nvidia.com/gpu", ["nvidia0/vgpu1"]), ("b", "nvidia.com/gpu", ["nvidia2/gi8"]))
    assert machine.holders(gpus) == {} and "cannot match" in machine.doubt
    for index, minor in enumerate([1, 0, 2]):
        machine.write(f"proc/driver/nvidia/gpus/0000:0{index}:00.0/information", f"Device Minor: \t {minor}\n")
    assert (machine.holders(gpus), machine.doubt) == ({1: [("a", None)], 2: [("b", "MIG-8")]}, None)
