import json
import time
from datetime import timedelta

import numpy as np
import pytest
from django.utils import timezone

from endpoints.history_import.file import parse_history
from endpoints.models import Endpoint
from gpulse.capacity.load import iter_loads
from gpulse.common.errors import InputError
from gpulse.core.models import Role

CSV = "time,waiting\n1740960600,1.5\n1740961200,\n"
INCOMPLETE_OR_UNSURE_TIMES = ("Mar 2025", "13:40", "040325 13:40", "03.14.2025", "4 Mar 2025 13:40 EST")
ROUTE = "/api/v1/imported-history/chat"


def prometheus(*series):
    return json.dumps({"data": {"resultType": "matrix", "result": [{"values": values} for values in series]}})


@pytest.mark.parametrize(
    "data",
    [
        CSV.encode(),
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace(",", "\t").encode("utf-16"),
        b'sep=;\n"Time"; Waiting\n2025-03-03 00:20:00;NaN\n\n2025-03-03T01:10:00+01:00;1.5',
        b'{"points": [{"time": 1740960600000, "waiting": 1.5}, {"time": 1740961200000, "waiting": null}]}',
        prometheus([[1740960600.0, "1.5"], [1740961200, "NaN"]]).encode(),
    ],
)
def test_a_history_is_read_however_it_was_saved(data):
    past = parse_history(data, "waiting")
    assert past.times_ms.tolist() == [1740960600000, 1740961200000]
    np.testing.assert_equal(past.columns, {"waiting": [1.5, np.nan]})


@pytest.mark.parametrize(
    "text",
    [
        "time,waiting\n45720,1250.5\n45730.5694444444,3",
        "time;waiting\n04.03.2025;1.250,5\n14.03.2025 13:40;3",
        "time;waiting\n04/03/2025 00:00;1 250,5\n14/03/2025 13:40;3",
        'time,waiting\n3/4/25 12:00 AM,"1,250.5"\n3/14/25 1:40 PM,3',
        "time,waiting,\n2025/03/04 00:00:00,1250.5,\n2025/03/14 13:40:00,3,",
        "time,waiting,remarks\n4 Mar 2025 00:00,1250.5,deploy 2\n14 Mar 2025 13:40,3,",
        "Load,\n,\n# 2025-04-01\nTime,Waiting\n,requests\n2025-03-04,1250.5\n2025-03-14 13:40,3\nTotal,1253.5",
        "time;waiting;remarks, misc\nMarch 4, 2025;1250,5;\nFri 14 Mar 2025 1:40 pm;3;",
        ",time,waiting\n0,2025-03-04,1250.5\n1,2025-03-14 13:40,3",
    ],
)
def test_a_spreadsheets_dates_numbers_and_extra_rows_are_understood(text):
    past = parse_history(text.encode())
    assert past.times_ms.tolist() == [1741046400000, 1741959600000]
    np.testing.assert_equal(past.columns, {"waiting": [1250.5, 3]})


def test_a_columns_name_may_be_words_and_a_cell_may_say_that_it_is_unknown():
    past = parse_history(b"time,Requests Per Second\n1740960600,#N/A\n1740961200,2")
    np.testing.assert_equal(past.columns, {"requests_per_second": [np.nan, 2]})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "at least two"),
        (CSV + "\0", "not CSV or JSON"),
        (CSV.replace("waiting", "rps"), "'rps' is not a known column"),
        (CSV.replace("1.5", "1,5"), "line 2 has more cells"),
        (CSV.replace("1.5", ""), "no values"),
        *((CSV.replace("1.5", value), "line 2: waiting must be") for value in ("-1", "inf", "1e300", "many")),
        *((CSV.replace("1740960600", value), "line 2: time must be") for value in ("", "9" * 400, "²", "today")),
        (CSV + "1740960600,2", "line 4 repeats a time"),
        ("[" * 9000, "more than 64 deep"),
        ("[1,]", "not valid JSON, at line 1"),
        ("// saved\n[]", "neither JSON, nor CSV"),
        ("time,waiting,\n1740960600,1,5\n1740961200,2,", "line 2 has more cells"),
        ('A title\ntime,waiting\n1740960600,7\n1740961200,"1,250"', "line 4: the comma in '1,250' may mark"),
        ("time;waiting\n1740960600;1,5\n1740961200;2.5", "line 2: waiting must be"),
        ("time,waiting\n3/3/2025 0:10,1\n3/4/2025 0:10,1", "line 3: '3/4/2025 0:10' may have its day or its month"),
        ("time,waiting\n14/3/2025 0:10,1\n3/15/2025 0:10,1", "line 3: time must be"),
        ("time,waiting\n03 04 2025,1\n03 05 2025,1", "line 2: '03 04 2025' may have its day or its month"),
        *((CSV.replace("1740960600", value), "line 2: time must be") for value in INCOMPLETE_OR_UNSURE_TIMES),
        ("[1, 2]", "point 1 must be"),
        (prometheus([], []), "has 2 series"),
        (prometheus([[1, "1"]]), "metric="),
    ],
    ids=lambda text: text[-20:].encode().hex()[:8],
)
def test_a_bad_history_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_history(text.encode())


def test_an_admin_imports_one_metric_after_another_and_can_take_them_out(as_role):
    endpoint, admin = Endpoint.objects.create(name="chat", settings={}), as_role(Role.ADMIN)
    end = time.time() // 600 * 600

    def post(client, metric, value, last=end):
        body = prometheus([[last - 60 * minute, value * (minute % 2)] for minute in range(60)])
        return client.post(f"{ROUTE}?metric={metric}", body, content_type="application/json")

    def means():
        [(_, load)] = iter_loads([endpoint], timezone.now() - timedelta(minutes=40), timezone.now())
        return load.requests_per_second[0], load.replicas_up[0]

    assert post(as_role(Role.OPERATOR), "replicas", 4).status_code == 403
    assert "in parts" in admin.post(ROUTE, " " * 2**22, content_type="text/csv").json()["detail"]
    assert "future" in post(admin, "replicas", 4, end + 7200).json()["detail"]
    assert "older" in post(admin, "replicas", 4, 1e9).json()["detail"]
    assert post(admin, "requests_per_second", 10).json()["points"] == 60
    post(admin, "replicas", 4)
    assert means() == (5, 2)
    assert admin.delete(ROUTE).status_code == 204
    assert np.isnan(means()).all()
