import re
from dataclasses import asdict

import pytest

from gpulse.agent.collector import Collector
from tests.agent.nvidia_smi import number, processes, read_dump, switch
from tests.support.nvml import MIB, FakeNvml, card, mig_device
from tests.support.shared import shared_files

PARTS = ("total", "reserved", "used", "free")


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    nvml = FakeNvml(tmp_path_factory.mktemp("nvml"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in nvml.env.items():
            patch.setenv(name, value)
        collector = Collector("node-1", 1, 5)
        yield nvml, collector
        collector.close()


def memory(element):
    return [number(element, f"fb_memory_usage/{part}", f"shared_fb_memory_usage/{part}") for part in PARTS]


def reported_memory(device):
    sizes = (getattr(device, f"memory_{part}_bytes") for part in PARTS)
    return [size and size / MIB for size in sizes]


@pytest.mark.parametrize("path", shared_files("nvidia-smi", "*.txt", "*.xml"))
def test_a_real_gpu_is_reported_as_nvidia_smi_shows_it(node, path):
    nvml, collector = node
    dump = read_dump(path)
    gpu = dump.find("gpu")
    version = (dump.findtext("driver_version") or "").partition(" ")[0] or None
    cuda = re.match(r"(\d+)\.(\d+)", dump.findtext("cuda_version") or "")
    power = [f"{group}power_readings/{{}}" for group in ("gpu_", "")]
    shown = {
        "uuid": gpu.findtext("uuid") or gpu.findtext("gpu_uuid"),
        "name": gpu.findtext("product_name"),
        "utilization_percent": number(gpu, "utilization/gpu_util", "utilization/gpu"),
        "temperature_celsius": number(gpu, "temperature/gpu_temp", "temperature/gpu_current_temp"),
        "power_watts": number(
            gpu, *(template.format(tag) for template in power for tag in ("power_draw", "average_power_draw"))
        ),
        "sm_clock_mhz": number(gpu, "clocks/sm_clock", "clocks/sm"),
        "sm_clock_max_mhz": number(gpu, "max_clocks/sm_clock", "max_clocks/sm"),
        "memory_clock_mhz": number(gpu, "clocks/mem_clock", "clocks/memory"),
        "ecc_enabled": switch(gpu, "ecc_mode/current_ecc", "ecc_mode/current"),
        "pcie_generation": number(gpu, ".//current_link_gen", ".//pcie_generation/current"),
        "pcie_generation_max": number(gpu, ".//max_link_gen", ".//pcie_generation/max"),
        "pcie_width": number(gpu, ".//current_link_width", ".//link_width/current"),
        "pcie_width_max": number(gpu, ".//max_link_width", ".//link_width/max"),
        "pcie_replays": number(gpu, "pci/replay_counter", "pci/replays_since_reset"),
    }
    slices = [
        (number(mig, "gpu_instance_id"), number(mig, "compute_instance_id"), memory(mig))
        for mig in gpu.iter("mig_device")
    ]
    listed = processes(gpu)
    entries = [(kind, (pid, mib, *(ids if ids[0] is not None else ()))) for pid, mib, kind, *ids in listed]
    total, reserved, used, free = memory(gpu)
    nvml.set_driver(version, cuda and int(cuda[1]) * 1000 + int(cuda[2]) * 10)
    state = card(
        shown["uuid"],
        shown["name"],
        total_mib=total,
        reserved_mib=reserved,
        used_mib=used,
        free_mib=free,
        utilization=shown["utilization_percent"],
        temperature=shown["temperature_celsius"],
        power_watts=shown["power_watts"],
        clocks=[value for name, value in shown.items() if name.endswith("_mhz")],
        ecc_enabled=shown["ecc_enabled"],
        pcie=[value for name, value in shown.items() if name.startswith("pcie_")],
        mig=[
            mig_device(f"MIG-{outer}-{inner}", outer, inner, total_mib=sizes[0], used_mib=sizes[2], free_mib=sizes[3])
            for outer, inner, sizes in slices
        ],
        processes=[entry for kind, entry in entries if "C" in kind],
        graphics=[entry for kind, entry in entries if "G" in kind],
    )
    nvml.set_gpus([state])

    report = collector.collect()
    reported = report.gpus[0]
    assert (report.driver.version, report.driver.cuda_version) == (version, cuda and cuda[0])
    assert reported.status == "ok"
    if shown["uuid"] is None:
        del shown["uuid"]
    assert {name: asdict(reported)[name] for name in shown} == shown
    assert reported_memory(reported) == [total, reserved, used, free]
    assert total or "trimmed" in path.name
    assert [
        (mig.gpu_instance_id, mig.compute_instance_id, reported_memory(mig)) for mig in reported.mig_devices
    ] == slices
    assert bool(slices) == ("mig" in path.name or "a100-sxm4" in path.name)
    assert {(process.pid, process.memory_used_bytes, process.mig_uuid) for process in reported.processes} == {
        (pid, mib and mib * MIB, f"MIG-{outer}-{inner}" if slices else None) for pid, mib, _, outer, inner in listed
    }
