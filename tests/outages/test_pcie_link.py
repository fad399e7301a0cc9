"""A PCIe link is judged by its width under load."""

import pytest

from tests.support.rig import gpu


@pytest.fixture
def show(rig, pager):
    node = rig.node()

    def show(seconds, width, utilization, **readings):
        node.gpus = [gpu(pcie_width=width, pcie_width_max=16, utilization_percent=utilization, **readings)]
        rig.run(seconds, min(seconds, 30))

    show(10, 16, 90)
    return show


@pytest.mark.parametrize(("utilization", "reasons"), [(0, None), (None, ["idle"])], ids=["by utilization", "under MIG"])
def test_a_gpu_that_narrows_its_link_at_idle_pages_nobody(rig, show, utilization, reasons):
    show(10, 8, 40)  # the load has just ended, and the mean still shows it
    show(240, 8, utilization, throttle_reasons=reasons)
    show(10, 16, 90)
    assert rig.ever() == []


def test_a_link_that_is_narrow_under_load_warns_once_while_load_comes_and_goes(pager, show):
    for _ in range(4):
        show(10, 8, 90), show(90, 4, 0)
    show(60, 8, 90), show(240, 4, 0)
    assert pager.heard() == [("pcie-link", "open")]
    assert "from x16 to x8" in pager.last["summary"]
    show(60, 16, 90), show(180, 4, 0)
    assert pager.heard() == [("pcie-link", "open"), ("pcie-link", "resolved")]
