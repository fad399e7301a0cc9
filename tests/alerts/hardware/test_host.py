import pytest

from gpulse.common.sizes import GIB
from gpulse.protocol.report import Disk, InfinibandPort


def ports(*states):
    return {"infiniband": [InfinibandPort(name=f"mlx5_{n}/1", state=state) for n, state in enumerate(states)]}


def disk(free_gib, total_gib=1000, **fields):
    return {"disks": [Disk(path="/data", total_bytes=total_gib * GIB, free_bytes=round(free_gib * GIB), **fields)]}


def ram(free_gib, total_gib=128):
    return {"memory_total_bytes": total_gib * GIB, "memory_available_bytes": round(free_gib * GIB)}


def test_only_an_infiniband_port_that_was_up_is_missed(show):
    assert show(host=ports("ACTIVE", "ACTIVE", "DOWN")) == []
    assert show(host=ports("ACTIVE", "DOWN", "DOWN")) == [("infiniband-down", "port-down", "warning")]
    assert show(host=ports("ACTIVE", "INIT", "DOWN")) == [("infiniband-down", "no-subnet-manager", "warning")]
    assert show(host=ports("ACTIVE"))
    assert show(host=ports("ACTIVE", "ACTIVE", "DOWN")) == []


def test_a_disk_that_is_nearly_full_warns_then_is_critical_and_a_failed_reading_resolves_nothing(show):
    assert show(240, 120, disk(30)) == [("disk-space", "nearly-full", "warning")]
    assert show(host=disk(0.5)) == show(host={"disks": []}) == [("disk-space", "nearly-full", "critical")]
    assert show(host=disk(600)) == []


@pytest.mark.parametrize("host", [disk(2000, 100_000), disk(8, 20), disk(0, read_only=True), disk(0, 1), ram(60, 2000)])
def test_terabytes_free_a_small_disk_or_one_that_cannot_be_written_is_fine(show, host):
    assert show(240, 120, host) == []


def test_a_steady_fall_is_reported_early_but_one_download_is_not(rig, show):
    for free_gib in (480, 340, 340, 340):
        show(120, 120, disk(free_gib))
    assert rig.ever() == []
    for free_gib in (300, 260, 220):
        found = show(120, 120, disk(free_gib))
    assert found == [("disk-space", "filling-fast", "warning")]


def test_ram_that_is_about_to_run_out_is_reported(show):
    assert show(240, 120, ram(3)) == [("host-memory", "nearly-full", "warning")]
    assert show(host={"memory_available_bytes": None})
    assert show(host=ram(50)) == []


def test_a_unified_memory_machine_runs_full_on_purpose(show):
    assert show(240, 120, ram(3), name="NVIDIA GB10", memory_total_bytes=None) == []
