import errno

from gpulse.agent.delivery import spool as spool_module
from gpulse.agent.delivery.spool import Spool
from gpulse.protocol.report import Driver, Report
from gpulse.protocol.report_size import report_json


def filled(spool, *sequences):
    for number in sequences:
        report = Report(node="n", run_id="r", sequence=number, taken_at=0, interval_seconds=1, driver=Driver())
        spool.add(report_json(report))
    return spool


def drained(spool):
    sequences = []
    while entry := spool.oldest():
        sequences.append(Report.model_validate_json(entry[1]).sequence)
        spool.remove(entry[0])
    return sequences


def test_the_oldest_reports_go_first_when_the_bound_is_reached_across_restarts(tmp_path):
    filled(Spool(tmp_path, 3 * 4096), *range(11))
    assert drained(filled(Spool(tmp_path, 3 * 4096), 11)) == [9, 10, 11]
    assert not list(tmp_path.iterdir())


def test_a_corrupt_missing_or_foreign_file_is_passed_over(tmp_path):
    filled(Spool(tmp_path), 0, 1, 2, 3)
    first, second, third, _ = sorted(tmp_path.iterdir())
    (tmp_path / "notes.txt").touch()
    first.write_bytes(b"\xff\0")
    second.write_text(second.read_text()[:20])
    spool = Spool(tmp_path)
    third.unlink()
    assert drained(spool) == [3]


def test_what_a_full_disk_will_not_take_waits_in_bounded_memory_until_there_is_room(tmp_path, monkeypatch):
    def write_if_room(path, content, write=spool_module.write_private):
        if len(list(tmp_path.iterdir())) >= room:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr(spool_module, "write_private", write_if_room)
    room = 2
    assert drained(filled(Spool(tmp_path), 0, 1, 2, 3)) == [0, 1, 2, 3]

    spool, room = filled(Spool(tmp_path), 0, 1, 2, 3), 10
    filled(spool, 4)
    assert drained(Spool(tmp_path)) == [0, 1, 2, 3, 4]

    room = 2
    monkeypatch.setattr(spool_module, "MAX_IN_MEMORY_BYTES", 1000)
    kept = drained(filled(Spool(tmp_path), *range(100)))
    assert 4 < len(kept) < 20
    assert kept == [0, 1, *range(102 - len(kept), 100)]
