import ctypes.util

import psutil
import pytest

from gpulse.agent.nvml import reader
from gpulse.agent.nvml.gpu_inventory import FORGET_AFTER_SECONDS, GpuInventory
from gpulse.agent.nvml.pipe import NvmlChild
from gpulse.agent.nvml.reader import MAX_UNKILLED_CHILDREN, NvmlReader, NvmlReading
from tests.support.nvml import DRIVER_NOT_LOADED, HANG, UNKNOWN, VERSION_MISMATCH, card, error
from tests.support.services import wait_for


def statuses(report):
    return {gpu.uuid: gpu.status for gpu in report.gpus}


def readers():
    return [child for child in psutil.Process().children() if "gpulse.agent.nvml.child" in child.cmdline()]


def test_a_hung_gpu_is_reported_beside_the_others_and_recovers(nvml, collector):
    healthy = [card("GPU-a"), card("GPU-b"), card("GPU-c")]
    nvml.set_gpus(healthy)
    agent = collector(deadline=1)
    wait_for(lambda: len(agent.collect().gpus) == 3, "a first reading")
    nvml.set_gpus([card("GPU-a"), card("GPU-b", hung=True), card("GPU-c", temperature=61)])
    assert statuses(agent.collect()) == {"GPU-a": "ok", "GPU-b": "hung", "GPU-c": "ok"}
    wait_for(lambda: [gpu.temperature_celsius for gpu in agent.collect().gpus] == [35, None, 61], "the other GPUs")
    nvml.set_gpus(healthy)
    wait_for(lambda: [gpu.temperature_celsius for gpu in agent.collect().gpus] == [35, 35, 35], "the GPU to recover")
    agent.close()
    assert not readers()


def test_a_hang_in_init_is_the_drivers_and_passes(nvml, collector):
    nvml.set_driver(init=HANG)
    agent = collector(deadline=0.3)
    assert agent.collect().driver.status == "hung"
    nvml.set_driver()
    wait_for(lambda: agent.collect().driver.status == "ok", "the driver to answer")


def test_readers_that_cannot_be_killed_do_not_pile_up(nvml, monkeypatch):
    nvml.set_gpus([card(hung=True)] * 8)
    nvml_reader, survivors = NvmlReader(0.1), []
    with monkeypatch.context() as patch:
        patch.setattr(NvmlChild, "kill", lambda child: survivors.append(child))
        wait_for(lambda: "blocked" in nvml_reader.read().driver.get("status_detail", ""), "the reader to give up")
        for _ in range(5):
            assert nvml_reader.read().driver["status"] == "hung"
        count = len(readers())
    for child in survivors:
        child.kill()
    nvml.set_gpus([card()])
    wait_for(lambda: nvml_reader.read().gpus.get(0, {}).get("temperature_celsius"), "readings to resume")
    nvml_reader.close()
    assert count <= MAX_UNKILLED_CHILDREN + 1


def test_a_reader_that_dies_is_replaced(nvml, collector):
    agent = collector()
    agent.collect()
    [child] = readers()
    child.kill()
    wait_for(lambda: child.status() == "zombie", "the reader to die")
    assert agent.collect().gpus[0].temperature_celsius == 35


@pytest.mark.parametrize(
    ("second", "status"),
    [
        ([card(lost=True)], "lost"),
        ([card("GPU-b", temperature=error(15))], "lost"),
        ([], "missing"),
        ([card(fault=error(UNKNOWN))], "unreadable"),
    ],
)
def test_a_failed_gpu_keeps_its_identity_across_a_restart_of_the_agent(nvml, collector, second, status):
    nvml.set_gpus([card("GPU-a"), card("GPU-b", "L4")])
    collector().collect()
    nvml.set_gpus([card("GPU-a"), *second])
    report = collector().collect()
    assert statuses(report) == {"GPU-a": "ok", "GPU-b": status}
    assert report.gpus[1].name
    assert report.gpus[1].memory_used_bytes is None


def test_a_new_session_is_tried_for_a_failed_gpu(nvml, collector, monkeypatch):
    nvml.set_gpus([card(lost=True)])
    agent = collector()
    agent.collect()
    before = readers()
    monkeypatch.setattr(reader.time, "monotonic", lambda real=reader.time.monotonic: real() + 61)
    assert statuses(agent.collect()) == {"node-1:gpu-0": "lost"}
    assert readers() != before


def test_a_gpu_is_forgotten_when_replaced_or_long_gone():
    def see(now, **slots):
        gpus = [{"uuid": uuid, "pci_bus_id": slot} for slot, uuid in slots.items()]
        return {gpu.uuid: gpu.status for gpu in roster.identify(NvmlReading({}, len(gpus), dict(enumerate(gpus))), now)}

    roster = GpuInventory("node-1", None)
    see(1, first="GPU-a", second="GPU-b")
    assert see(2, second="GPU-c") == {"GPU-c": "ok", "GPU-a": "missing"}
    assert see(3 + FORGET_AFTER_SECONDS, second="GPU-c") == {"GPU-c": "ok"}


@pytest.mark.parametrize(
    ("code", "status"), [(DRIVER_NOT_LOADED, "not-loaded"), (VERSION_MISMATCH, "mismatch"), (UNKNOWN, "error")]
)
def test_a_driver_that_fails_to_start_is_named_and_picked_up_later(nvml, collector, code, status):
    collector().collect()
    nvml.set_driver(init=error(code))
    agent = collector()
    report = agent.collect()
    assert (report.driver.status, [gpu.status for gpu in report.gpus]) == (status, ["unreadable"])
    nvml.set_driver()
    assert [gpu.status for gpu in agent.collect().gpus] == ["ok"]


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="this machine has the real library")
def test_a_library_that_is_installed_later_is_picked_up(nvml, collector):
    nvml.uninstall()
    agent = collector()
    assert agent.collect().driver.status == "absent"
    nvml.install()
    assert len(agent.collect().gpus) == 1
