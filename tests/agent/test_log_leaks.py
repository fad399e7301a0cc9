import pytest

from gpulse.protocol.report_size import report_json
from tests.agent.reports import engine_of, exit_of
from tests.log_leaks.planted import LOG, OOM, PRIVATE, leaked

pytestmark = pytest.mark.usefixtures("nvml", "only_our_processes")


def test_nothing_planted_in_a_log_file_is_in_a_report(collector, vllm):
    server = vllm()
    agent = collector(logs=[server.log])
    engine_of(agent.collect(), server)
    server.write_log(*LOG)
    while_running = report_json(agent.collect())
    server.kill()
    event = exit_of(agent, server)
    assert event.log_lines[-1] == OOM
    assert leaked(while_running + event.model_dump_json(), PRIVATE) == []
