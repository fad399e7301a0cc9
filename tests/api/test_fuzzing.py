import pytest

from gpulse.core.models import Role


@pytest.mark.parametrize(
    ("examples", "reads_back"),
    [(4, False), pytest.param(100, True, marks=[pytest.mark.real, pytest.mark.timeout(1800)])],
)
def test_schemathesis_finds_no_server_error(rig, as_role, monkeypatch, examples, reads_back):
    from tests.support.fuzzing import Fuzzer

    fuzzer = Fuzzer(rig, as_role(Role.ADMIN), monkeypatch)
    fuzzer.run(examples, seed=1, reads_back=reads_back)

    assert not fuzzer.errors, "\n".join(f"{place}: {example}" for place, example in fuzzer.errors.items())
    assert [(label, status) for label, status in fuzzer.statuses if status >= 500 or status == 401] == []
    reached = {label for label, status in fuzzer.statuses if status < 300}
    assert len(reached) > 0.6 * len(dict(fuzzer.statuses))
    print(len(fuzzer.statuses), "requests; never accepted:", sorted(dict(fuzzer.statuses).keys() - reached))
