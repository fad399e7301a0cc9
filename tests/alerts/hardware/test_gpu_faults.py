import pytest

from gpulse.protocol.nvlinks import NvLink
from gpulse.protocol.report import Driver
from tests.support.rig import gpu


def links(*states):
    return [NvLink(index=index, active=active) for index, active in enumerate(states)]


def test_a_rise_in_uncorrected_errors_is_critical_until_it_has_stopped(show):
    show(ecc_uncorrected_volatile=0)
    assert show(ecc_uncorrected_volatile=2) == [("ecc-errors", "uncorrected-errors", "critical")]
    assert show(900, 300)
    assert show(ecc_uncorrected_volatile=2) == []


def test_an_old_count_a_gap_a_reset_and_corrected_errors_are_no_rise(rig, show):
    for volatile, lifetime in ((5, 9), (None, None), (5, 9), (0, 9)):
        show(30, ecc_uncorrected_volatile=volatile, ecc_uncorrected_lifetime=lifetime, ecc_corrected_volatile=lifetime)
    assert rig.ever() == []
    assert show(ecc_uncorrected_volatile=0, ecc_uncorrected_lifetime=10)


def test_a_pending_remap_warns_a_failed_one_is_critical_and_a_finished_one_is_fine(show):
    assert show(remap_pending=False, remap_failed=False, remapped_rows_uncorrectable=3) == []
    assert show(remap_pending=True) == [("row-remap", "remap-pending", "warning")]
    assert show(remap_failed=True) == show() == [("row-remap", "remap-failed", "critical")]
    assert show(remap_pending=False, remap_failed=False) == []


def test_throttling_that_lasts_is_reported_though_it_flickers(show):
    for reasons in (["software-thermal"], []) * 6:
        found = show(30, throttle_reasons=reasons)
    assert found == [("gpu-throttled", "thermal", "warning")]
    assert show(throttle_reasons=["hardware-slowdown", "power-brake"]) == [("gpu-throttled", "power-brake", "warning")]
    assert show(120, 60)
    assert show(throttle_reasons=[]) == []


def test_the_power_cap_idling_and_a_hot_moment_are_not_throttling(rig, show):
    show(120, 60, throttle_reasons=["hardware-thermal"])
    show(480, 120, throttle_reasons=["software-power-cap"])
    show(480, 120, throttle_reasons=["idle", "software-thermal"])
    assert rig.ever() == []


def test_only_an_nvlink_that_was_up_is_missed(rig, show):
    assert show(nvlinks=links(True, True, False)) == []
    assert show(nvlinks=links(True, False, False)) == [("nvlink-down", "link-down", "critical")]
    assert "1 of its 2" in rig.open()[0].summary
    assert show(nvlinks=links(True))
    assert show(nvlinks=links(True, True, False)) == []


def test_nvlinks_may_be_down_after_a_boot_by_permission_or_under_mig(rig, show):
    show(nvlinks=links(True, True))
    show(nvlinks=links(False, False), host={"uptime_seconds": 60})
    rig.configure(rules={"nvlink-down": {"allowed_down": 1}})
    show(nvlinks=links(True, False), host={"uptime_seconds": 6000})
    show(nvlinks=links(False, False), mig_enabled=True)
    assert rig.ever() == []


def test_a_pcie_link_that_narrows_is_reported_until_its_width_is_accepted(rig, show):
    show(pcie_width=16)
    assert show(180, 60, pcie_width=8, utilization_percent=90) == [("pcie-link", "link-narrowed", "warning")]
    rig.configure(rules={"pcie-link": {"accepted_lanes": 8}})
    assert show(pcie_width=8) == []


def test_a_narrow_slot_an_idle_generation_and_a_move_to_another_slot_are_not_news(rig, show):
    for generation in (5, 1):
        show(240, 120, pcie_width=8, pcie_width_max=16, pcie_generation=generation, pcie_generation_max=5)
    show(240, 120, pcie_width=4, pci_bus_id="00000000:99:00.0")
    assert rig.ever() == []


def test_fabric_manager_gets_time_after_a_boot_and_is_then_missed(show):
    assert show(240, 120) == show(240, 120, fabric_state="in-progress", host={"uptime_seconds": 200}) == []
    missed = show(240, 120, fabric_state="not-started", host={"uptime_seconds": 900})
    assert missed == show() == [("fabric-manager", "not-started", "critical")]
    assert show(fabric_state="ready") == []


def test_a_vgpu_may_take_a_while_to_get_its_licence_but_no_longer(show):
    assert show(120, 60, vgpu_licensed=False) == show(600, 300, vgpu_licensed=True) == []
    assert show(600, 300, vgpu_licensed=False) == [("vgpu-unlicensed", "no-licence", "warning")]
    assert show(vgpu_licensed=True) == []


def test_a_node_that_comes_back_with_fewer_gpus_is_told_which_is_missing(rig, node, show):
    show(30, pci_bus_id="00000000:18:00.0")
    node.is_reporting = False
    rig.run(180, step=60)
    node.is_reporting, node.run_id = True, "run-2"
    node.gpus = [gpu("GPU-1", index=0, pci_bus_id="00000000:28:00.0")]
    rig.run(60, step=30)
    assert [(incident.rule, incident.cause, incident.gpu) for incident in rig.open()] == [
        ("gpu-lost", "not-listed", "GPU-0")
    ]


@pytest.mark.parametrize(("status", "cause"), [("hung", "nvml-hung"), ("mismatch", "driver-library-mismatch")])
def test_a_hung_or_mismatched_driver_is_one_incident_even_where_no_card_was_ever_seen(rig, node, status, cause):
    node.driver = rig.node("new").driver = Driver(status=status)
    node.gpus = [gpu("GPU-0", status="unreadable"), gpu("GPU-1", status="unreadable")]
    rig.run(60, step=30)
    assert rig.ever() == [("gpu-lost", cause)] * 2


@pytest.mark.parametrize(
    ("in_container", "driver_error", "card_errors", "expected"),
    [
        (True, 999, (None, None), [("agent-blind", "container-lost-access")]),
        (True, None, (999, 999), [("agent-blind", "container-lost-access")]),
        (True, None, (4, 4), [("agent-blind", "container-lost-access")]),
        (False, 4, (None, None), [("agent-blind", "no-permission")]),
        (False, None, (999, 999), [("gpu-lost", "gpu-unreadable")] * 2),
        (True, None, (999,), [("gpu-lost", "gpu-unreadable")]),
        (True, None, (4,), []),
    ],
)
def test_losing_access_is_told_from_losing_a_card(rig, node, show, in_container, driver_error, card_errors, expected):
    node.host, well = node.host.model_copy(update={"in_container": in_container}), (node.driver, list(node.gpus))
    node.driver = Driver(status="error", nvml_error=driver_error) if driver_error else node.driver
    for index, code in enumerate(card_errors):
        node.gpus[index] = gpu(f"GPU-{index}", status="unreadable", nvml_error=code)
    rig.run(60, step=30)
    assert rig.ever() == expected
    node.driver, node.gpus = well
    assert show(30) == []
