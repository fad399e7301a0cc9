"""docs/limits.md against the constants."""

import re
from pathlib import Path

from django.conf import settings

from endpoints.history_import.file import MOST_POINTS
from fleet.ingest import rate_limit
from gpulse.bench import datasets, files
from gpulse.capacity.benchmarks import uploads
from gpulse.clients import dcgm
from gpulse.clients import limits as answers
from gpulse.clients.platforms.base import MOST_INSTANCES
from gpulse.clients.platforms.kubernetes import access, api
from gpulse.common import json_limits
from gpulse.core.backup.archive import MAX_LINE_BYTES
from gpulse.core.middleware import body_limit as body
from gpulse.core.middleware import rate_limit as rates
from gpulse.dashboard.live import websocket_limits
from gpulse.dashboard.views.diagnose import MAX_UPLOAD_BYTES
from gpulse.diagnosis.launch_files import LONGEST_SETTINGS, documents
from gpulse.diagnosis.logs.decoding import MAX_LOG_BYTES
from gpulse.diagnosis.memory.config import MAX_CONFIG_BYTES
from gpulse.fleetfile import document, extent, fleet_file
from gpulse.protocol.envelope import MAX_COMPRESSED_BYTES, MAX_REPORT_BYTES
from gpulse.server import connections, limits

_UNITS = {"": 1, " KiB": 2**10, " MiB": 2**20}
USUAL_BYTES = limits.USUAL_BODY.most_bytes // 2**20 * 2**20


def of(rate):
    return rate.burst, rate.per_second


# Each row's figures, in the order written. tests/limits/test_shapes.py holds a report to the plain numbers here.
ROWS = {
    "Any request": (
        *(connections.MOST_HEADER_BYTES, connections.HEADER_SECONDS),
        *(body.SLOWEST_BYTES_A_SECOND, body.LONGEST_PAUSE_SECONDS, limits.MOST_AT_ONCE, limits.WAIT_SECONDS),
    ),
    "Bodies held": (body.MOST_HELD_FOR_AN_ADDRESS, body.MOST_HELD_BYTES, body.FREE_BYTES),
    "API JSON": (USUAL_BYTES, json_limits.DEEPEST, settings.DATA_UPLOAD_MAX_NUMBER_FIELDS, *of(rates.CHANGES)),
    "Uploads": (*of(rates.UPLOADS), limits.MOST_UPLOADS_AT_ONCE),
    "Enrolment": (
        limits.MOST_ENROLMENT_BYTES,
        *of(rates.ENROLMENTS),
        limits.MOST_ENROLMENTS_AT_ONCE,
        limits.ENROLMENT_WAIT_SECONDS,
    ),
    "A node's report": (
        *(MAX_REPORT_BYTES, MAX_COMPRESSED_BYTES, 200, 64, 256, 128, 200),
        *(rate_limit.BURST, rate_limit.REPORTS_A_SECOND, rate_limit.BYTES_A_REPORT),
        *(limits.MOST_AT_ONCE, limits.REPORT_WAIT_SECONDS),
    ),
    "`fleet.yaml`": (
        *(document.MAX_BYTES, extent.DEEPEST, extent.MOST_PARTS, extent.MOST_CHARACTERS),
        *fleet_file.MOST_ENTRIES.values(),
    ),
    "A log": (MAX_UPLOAD_BYTES, MAX_LOG_BYTES),
    "A benchmark result": (
        *(uploads.MOST_BYTES, files.MOST_FILE_BYTES),
        *(json_limits.DEEPEST, json_limits.MOST_PARTS, uploads.MOST_RESULTS),
    ),
    "A benchmark's dataset": (datasets.MOST_ENTRY_CHARACTERS,),
    "An imported history": (USUAL_BYTES, json_limits.DEEPEST, MOST_POINTS),
    "Launch settings": (LONGEST_SETTINGS, documents.DEEPEST, documents.LARGEST_EXPANDED),
    "A model's": (MAX_CONFIG_BYTES,),
    "A kubeconfig": (access.MOST_FILE_BYTES, documents.DEEPEST),
    "A backup": (MAX_LINE_BYTES,),
    "Live sockets": (
        *(connections.MOST_MESSAGE_BYTES, websocket_limits.MOST_FOR_AN_ACCOUNT, websocket_limits.MOST_SOCKETS),
        *(*of(websocket_limits.OPENINGS), *of(websocket_limits.MESSAGES)),
    ),
    "Any answer": (answers.MOST_HEAD_BYTES, answers.MOST_BODY_BYTES, answers.MOST_BODY_PIECES),
    "A metrics page": (answers.MOST_SERIES_CHARACTERS, answers.MOST_CHARACTERS_OF_ALL_SERIES, answers.MOST_SERIES),
    "An engine's JSON": (answers.MOST_JSON_BYTES, json_limits.DEEPEST, answers.MOST_JSON_PARTS),
    "A probe's stream": (answers.MOST_STREAM_LINE_BYTES, answers.MOST_STREAM_LINES),
    "A dcgm-exporter's": (dcgm.MOST_SERIES,),
    "A platform's": (json_limits.DEEPEST, api.MOST_ITEMS, MOST_INSTANCES),
}


def test_every_figure_in_the_table_is_the_one_in_force():
    rows = re.findall(r"(?m)^\| (.*)", (Path(__file__).parents[2] / "docs/limits.md").read_text())[1:]
    for row, (name, figures) in zip(rows, ROWS.items(), strict=True):
        written = [int(n.replace(",", "")) * _UNITS[unit] for n, unit in re.findall(r"(\d[\d,]*)( [KM]iB|)", row)]
        assert row.startswith(name) and tuple(written) == figures, name
    assert of(connections.PINGS) == of(websocket_limits.MESSAGES)
