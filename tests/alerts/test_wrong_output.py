import pytest

from gpulse.clients.output_checks import OutputFlaw


@pytest.fixture
def answer(monkeypatch):
    """Fields for the result of every later probe."""
    from tests.support import rig

    fields, generation = {}, rig.Generation
    monkeypatch.setattr(rig, "Generation", lambda **own: generation(**own, **fields))
    return fields


@pytest.mark.parametrize("flaw", OutputFlaw)
def test_two_flawed_answers_in_a_row_degrade_it_and_a_sound_one_clears_it(rig, answer, flaw):
    rig.endpoint(expect="Paris")
    answer.update(flaw=flaw, excerpt="<b>Lyon</b>")
    rig.run(10)
    assert (rig.state(), rig.ever()) == ("serving", [])
    rig.run(30)
    assert (rig.state(), rig.ever()) == ("degraded", [("wrong-output", flaw)])
    assert "<b>Lyon</b>" in rig.open()[0].evidence[1]
    answer.clear()
    rig.run(30)
    assert (rig.state(), rig.open()) == ("serving", [])


def test_a_flaw_now_and_then_is_no_incident(rig, answer):
    rig.endpoint()
    for flaw in [OutputFlaw.DEGENERATE, None] * 2:
        answer["flaw"] = flaw
        rig.run(30)
    assert rig.ever() == []


def test_neither_an_unfinished_thought_nor_an_outage_resolves_a_wrong_answer(rig, answer):
    server = rig.endpoint(expect="Paris")
    answer["flaw"] = OutputFlaw.WRONG_ANSWER
    rig.run(40)
    answer.update(flaw=None, is_cut_short=True)
    rig.run(30)
    server.close_port()
    rig.run(20)
    assert len(rig.open("wrong-output")) == 1


def test_a_gateway_is_not_blamed_for_what_its_replica_says(rig, answer):
    rig.endpoint(url="gateway:4000", replicas=["gpu-1:8000"], probe="generate")
    answer["flaw"] = OutputFlaw.DEGENERATE
    rig.run(40)
    assert rig.ever() == [("wrong-output", "degenerate-output")]


def test_a_replica_that_answers_again_is_no_longer_stuck_though_it_answers_wrongly(rig, answer):
    server = rig.endpoint()
    answer["flaw"] = OutputFlaw.DEGENERATE
    rig.run(40)
    server.freeze()
    rig.seconds_until(lambda: rig.open("stuck-queue"), step=10)
    server.thaw()
    rig.run(90, step=10)
    assert [incident.rule for incident in rig.open()] == ["wrong-output"]
