import csv
from datetime import UTC, datetime

from gpulse.core.api.csv_response import csv_response


def test_text_stays_text_a_number_stays_a_number_and_unknown_stays_empty():
    row = ["=1+1", " @SUM(A1)", 'a,"b"', -2.5, None, datetime(2026, 1, 2, tzinfo=UTC)]
    answer = csv_response('a"b', ["-h"], [row])
    assert list(csv.reader(answer.text.splitlines())) == [
        ["'-h"],
        ["'=1+1", "' @SUM(A1)", 'a,"b"', "-2.5", "", "2026-01-02T00:00:00+00:00"],
    ]
    assert answer["Content-Disposition"] == r'attachment; filename="a\"b.csv"'
