"""The tests in this directory work from outside: reports and HTTP go in, and notifications come out."""

from dataclasses import replace


def test_an_endpoint_that_dies_pages_within_two_minutes_and_resolves_when_it_is_back(rig, pager):
    server = rig.endpoint()
    rig.run(60)
    server.close_port()
    rig.run(120)
    assert pager.heard() == [("endpoint-down", "open")]
    server.health = "ok"
    rig.run(60)
    assert pager.heard() == [("endpoint-down", "open"), ("endpoint-down", "resolved")]


def test_a_hang_that_keeps_its_gpu_busy_pages_within_three_minutes(rig, pager, chat):
    chat.node.gpus[0] = replace(chat.node.gpus[0], utilization_percent=100)
    chat.freeze()
    rig.run(120)
    assert pager.heard() == []  # it could be a long prefill
    rig.run(50)
    assert pager.heard() == [("stuck-queue", "open")]
