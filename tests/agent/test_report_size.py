import threading

from gpulse.agent.engines.tracker import EngineTracker
from gpulse.agent.events import REPEAT_REPORTS, REPEAT_SECONDS, EventBuffer
from gpulse.protocol.envelope import MAX_REPORT_BYTES
from gpulse.protocol.report import Driver, Engine, EngineExitEvent, Gpu, GpuBeforeExit, GpuProcess, Report, XidEvent
from gpulse.protocol.report_size import fit_report, report_json
from tests.agent.reports import engine_of

EMPTY = Report(node="n", run_id="r", sequence=0, taken_at=0, interval_seconds=1, driver=Driver())
CROWD = [GpuProcess(pid=pid, name="\u2588" * 200, memory_used_bytes=pid) for pid in range(256)]
ENGINE = Engine(id="e", pid=1, started_at=0)


def exit_event(number, **fields):
    return EngineExitEvent(id=f"exit:{number}", at=0, engine=ENGINE, log_lines=['"' * 1000] * 48, **fields)


def test_the_largest_possible_report_is_cut_to_fit_and_keeps_its_gpus_and_an_exit():
    engine = ENGINE.model_copy(update={"flags": {f"flag-{number}": "x" * 1000 for number in range(200)}})
    gpus = [Gpu(uuid=f"GPU-{number}", processes=CROWD) for number in range(64)]
    event = exit_event(0, cards=[GpuBeforeExit(uuid="GPU-0", processes=CROWD)] * 64)
    text = report_json(fit_report(EMPTY.model_copy(update={"gpus": gpus, "engines": [engine] * 128}), [event]))
    assert len(text.encode()) <= MAX_REPORT_BYTES
    report = Report.model_validate_json(text)
    assert (len(report.gpus), report.gpus[0].processes[0].pid, report.engines[0].flags_complete) == (64, 255, False)
    assert report.events[0].log_lines == event.log_lines


def test_events_that_do_not_fit_go_in_later_reports():
    events, seen = EventBuffer(), set()
    for number in range(300):
        events.add(exit_event(number) if number < 30 else XidEvent(id=f"xid:{number}", at=0, xid=13))
    for _ in range(4):
        report = fit_report(EMPTY, events.due())
        events.mark_reported(report.events)
        assert len(report_json(report).encode()) <= MAX_REPORT_BYTES
        seen |= {event.id for event in Report.model_validate_json(report_json(report)).events}
    assert len(seen) == 300


def test_an_event_repeats_for_a_time_and_a_number_of_reports():
    now = 0
    events = EventBuffer(clock=lambda: now)
    events.add(often := XidEvent(id="often", at=0, xid=13))
    events.add(never := XidEvent(id="never", at=0, xid=13))
    for _ in range(REPEAT_REPORTS):
        events.mark_reported([often])
    assert events.due() == [never, often]
    now = REPEAT_SECONDS + 1
    assert events.due() == [never]


def test_reports_go_on_while_reading_processes_is_blocked(nvml, collector, vllm, monkeypatch):
    server, agent, release, calls = vllm(), collector(), threading.Event(), []
    agent.collect()
    monkeypatch.setattr(agent._process_scan, "_deadline_seconds", 0.1)
    monkeypatch.setattr(EngineTracker, "observe", lambda *_: calls.append(1) or release.wait())
    reports = [agent.collect() for _ in range(3)]
    release.set()
    assert len(calls) <= 1
    for report in reports:
        assert engine_of(report, server)
        assert (report.gpus[0].temperature_celsius, report.gpus[0].processes) == (35, None)
