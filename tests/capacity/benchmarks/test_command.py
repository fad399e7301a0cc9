import shlex

import pytest

from gpulse.bench.cli.flags import parse_flags
from gpulse.bench.cli.plan import plan_of
from gpulse.capacity.models import Run
from tests.capacity.benchmarks.samples import start


@pytest.mark.parametrize(
    "fields",
    [
        {"request_rate": 2.5, "burstiness": 0.5, "model": "it's a $model", "backend": "openai"},
        {"sweep": True, "start_rate": 0.5, "max_concurrency": 9, "input_len": 77},
    ],
)
def test_the_command_on_a_runs_page_asks_for_the_same_load(rig, admin, fields):
    rig.endpoint(allow_benchmarks=True, objectives={"ttft": "1500ms", "itl": "40ms"})
    plan = plan_of(parse_flags(shlex.split(start(admin, **fields).json()["command"])[2:]))
    asked, apart = Run.objects.get().spec.plan, {"endpoint", "request_timeout_seconds"}
    assert (plan.route, plan.model_dump(exclude=apart)) == (asked.route, asked.model_dump(exclude=apart))
    assert plan.goodput.limits == {"ttft": 1500, "tpot": 40}
