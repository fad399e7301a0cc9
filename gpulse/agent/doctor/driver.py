"""Checks that the agent can read the NVIDIA driver, each GPU, and the scheduler's GPU allocations."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from gpulse.agent.doctor.results import TIMEOUT_SECONDS, CheckResult, ok, problem, warning
from gpulse.agent.nvml.gpu_inventory import GpuInventory
from gpulse.agent.nvml.reader import NvmlReader
from gpulse.agent.pause_file import current_pause, format_utc
from gpulse.agent.procfs import HostPaths, ProcFs
from gpulse.agent.schedulers.reader import SchedulerReader
from gpulse.protocol.report import Driver, Gpu

_NVML_PERMISSION_ERRORS = {4, 17}
_DEVICE_ACCESS_FIX = (
    "Let this user open /dev/nvidia*. In a unit, check DevicePolicy and PrivateDevices; restart a container."
)
_FIXES = {
    "absent": "If this machine has NVIDIA GPUs, install the driver. A container needs --gpus all, with the"
    " `utility` capability.",
    "not-loaded": "Run `sudo modprobe nvidia`. A new kernel needs the module rebuilt.",
    "mismatch": "The driver was upgraded while loaded. Reboot, or run `gpulse agent pause` and reload its modules.",
    "hung": "Look for Xids in `sudo dmesg`, and reboot the node.",
    "error": "Run nvidia-smi. If that fails too, read the kernel log.",
}


def check_driver(roots: HostPaths, state_dir: Path | None) -> Iterator[CheckResult]:
    if state_dir and (pause := current_pause(state_dir)):
        detail = f"the agent is paused until {format_utc(pause.until)}, so the driver was not checked"
        yield warning("driver", detail, "Run `gpulse agent resume` when the work is done.")
        return
    with contextlib.closing(NvmlReader(TIMEOUT_SECONDS)) as reader:
        reading = reader.read()
    driver, gpus = Driver.model_validate(reading.driver), GpuInventory("node", None).identify(reading, 0)
    if driver.status != "ok":
        fix = _DEVICE_ACCESS_FIX if driver.nvml_error in _NVML_PERMISSION_ERRORS else _FIXES[driver.status]
        # A missing driver is only a warning, because `gpulse up` also runs an agent on machines with no GPU.
        result = warning if driver.status == "absent" else problem
        yield result("driver", f"NVML cannot be used: {driver.status_detail or driver.status}", fix)
        return
    yield ok("driver", f"NVML responds: driver {driver.version or 'unknown'}, CUDA {driver.cuda_version or 'unknown'}")
    yield from _check_gpus(gpus)
    yield from _check_schedulers(roots, gpus)


def _check_gpus(gpus: list[Gpu]) -> Iterator[CheckResult]:
    if not gpus:
        yield warning("GPUs", "the driver lists none", "Compare `lspci -d 10de:`. A container must be given its GPUs.")
    elif all(gpu.status == "ok" for gpu in gpus):
        yield ok("GPUs", f"{len(gpus)} of {len(gpus)} can be read")
    for gpu in gpus:
        if gpu.status != "ok":
            reset = "Look for Xids in `sudo dmesg`. Then run `gpulse agent pause` and reset it, or reboot."
            fix = _DEVICE_ACCESS_FIX if gpu.nvml_error in _NVML_PERMISSION_ERRORS else reset
            yield problem("GPUs", f"GPU {gpu.index} is {gpu.status}: {gpu.status_detail}", fix)
        elif gpu.processes is None:
            fix = "With MIG, give the agent's user the nvidia-caps monitor device, or run it as root."
            yield warning("GPUs", f"GPU {gpu.index} does not list its processes", fix)


def _check_schedulers(roots: HostPaths, gpus: list[Gpu]) -> Iterator[CheckResult]:
    proc = ProcFs(roots.proc)
    reader = SchedulerReader(proc, roots)
    reader.with_allocations(gpus, {pid: process for pid in proc.pids() if (process := proc.process(pid))})
    if not reader.schedulers:
        yield ok("scheduler", "neither a kubelet nor Slurm allocates GPUs here")
    for scheduler in reader.schedulers or []:
        if scheduler.doubt is None:
            yield ok("scheduler", f"the GPUs that {scheduler.name} has allocated can be read")
            continue
        needs = (
            "let it read /var/lib/kubelet" if scheduler.name == "kubernetes" else "put a working scontrol on its PATH"
        )
        fix = f"If the agent cannot read it, {needs}. Until then, idle GPUs on this node are not counted as free."
        yield warning("scheduler", scheduler.doubt, fix)
