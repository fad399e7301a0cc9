"""docs/limits.md against the constants."""

import re
from pathlib import Path

from django.conf import settings

from endpoints.history_import.file import MAX_POINTS
from fleet.ingest import rate_limit
from gpulse.bench import datasets, files
from gpulse.capacity.benchmarks import uploads
from gpulse.clients import dcgm
from gpulse.clients import limits as answers
from gpulse.clients.platforms.base import MAX_INSTANCES
from gpulse.clients.platforms.kubernetes import access, api
from gpulse.common import json_limits
from gpulse.core.backup.archive import MAX_LINE_BYTES
from gpulse.core.middleware import body_limit as body
from gpulse.core.middleware import rate_limit as rates
from gpulse.dashboard.live import websocket_limits
from gpulse.dashboard.log_upload import MAX_UPLOAD_BYTES
from gpulse.diagnosis.launch_files import MAX_SETTINGS_CHARACTERS, documents
from gpulse.diagnosis.logs.decoding import MAX_LOG_BYTES
from gpulse.diagnosis.memory.config import MAX_CONFIG_BYTES
from gpulse.fleetfile import extent, fleet_file, yaml_reader
from gpulse.protocol.envelope import MAX_COMPRESSED_BYTES, MAX_REPORT_BYTES
from gpulse.server import connections, limits

_UNITS = {"": 1, " KiB": 2**10, " MiB": 2**20}
USUAL_BYTES = limits.DEFAULT_BODY_LIMIT.max_bytes // 2**20 * 2**20


def of(rate):
    return rate.burst, rate.per_second


# Each row's figures, in the order written. tests/limits/test_shapes.py holds a report to the plain numbers here.
ROWS = {
    "Any request": (
        *(connections.MAX_HEADER_BYTES, connections.HEADER_SECONDS),
        *(body.MIN_BYTES_PER_SECOND, body.MAX_PAUSE_SECONDS, limits.MAX_CONCURRENT_REQUESTS, limits.WAIT_SECONDS),
    ),
    "Bodies held": (body.MAX_BUFFERED_BYTES_PER_ADDRESS, body.MAX_BUFFERED_BYTES, body.UNCOUNTED_BYTES),
    "API JSON": (USUAL_BYTES, json_limits.MAX_DEPTH, settings.DATA_UPLOAD_MAX_NUMBER_FIELDS, *of(rates.CHANGES)),
    "Uploads": (*of(rates.UPLOADS), limits.MAX_CONCURRENT_UPLOADS),
    "Enrolment": (
        limits.MAX_ENROLMENT_BYTES,
        *of(rates.ENROLMENTS),
        limits.MAX_CONCURRENT_ENROLMENTS,
        limits.ENROLMENT_WAIT_SECONDS,
    ),
    "A node's report": (
        *(MAX_REPORT_BYTES, MAX_COMPRESSED_BYTES, 200, 64, 256, 128, 200),
        *(rate_limit.BURST, rate_limit.REPORTS_PER_SECOND, rate_limit.BYTES_PER_REPORT),
        *(limits.MAX_CONCURRENT_REQUESTS, limits.REPORT_WAIT_SECONDS),
    ),
    "`fleet.yaml`": (
        *(yaml_reader.MAX_BYTES, extent.DEEPEST, extent.MOST_PARTS, extent.MOST_CHARACTERS),
        *fleet_file.MAX_ENTRIES.values(),
    ),
    "A log": (MAX_UPLOAD_BYTES, MAX_LOG_BYTES),
    "A benchmark result": (
        *(uploads.MAX_BYTES, files.MAX_FILE_BYTES),
        *(json_limits.MAX_DEPTH, json_limits.MAX_JSON_PARTS, uploads.MAX_RESULTS),
    ),
    "A benchmark's dataset": (datasets.MAX_ENTRY_CHARACTERS,),
    "An imported history": (USUAL_BYTES, json_limits.MAX_DEPTH, MAX_POINTS),
    "Launch settings": (MAX_SETTINGS_CHARACTERS, documents.DEEPEST, documents.LARGEST_EXPANDED),
    "A model's": (MAX_CONFIG_BYTES,),
    "A kubeconfig": (access.MAX_FILE_BYTES, documents.DEEPEST),
    "A backup": (MAX_LINE_BYTES,),
    "Live sockets": (
        *(connections.MAX_MESSAGE_BYTES, websocket_limits.MAX_SOCKETS_PER_ACCOUNT, websocket_limits.MAX_SOCKETS),
        *(*of(websocket_limits.OPENINGS), *of(websocket_limits.MESSAGES)),
    ),
    "Any answer": (answers.MAX_HEADER_BYTES, answers.MAX_BODY_BYTES, answers.MAX_BODY_CHUNKS),
    "A metrics page": (answers.MAX_SERIES_CHARACTERS, answers.MAX_TOTAL_SERIES_CHARACTERS, answers.MAX_SERIES),
    "An engine's JSON": (answers.MAX_JSON_BYTES, json_limits.MAX_DEPTH, answers.MAX_JSON_PARTS),
    "A probe's stream": (answers.MAX_STREAM_LINE_BYTES, answers.MAX_STREAM_LINES),
    "A dcgm-exporter's": (dcgm.MAX_SERIES,),
    "A platform's": (json_limits.MAX_DEPTH, api.MAX_ITEMS, MAX_INSTANCES),
}


def test_every_figure_in_the_table_is_the_one_in_force():
    rows = re.findall(r"(?m)^\| (.*)", (Path(__file__).parents[2] / "docs/limits.md").read_text())[1:]
    for row, (name, figures) in zip(rows, ROWS.items(), strict=True):
        written = [int(n.replace(",", "")) * _UNITS[unit] for n, unit in re.findall(r"(\d[\d,]*)( [KM]iB|)", row)]
        assert row.startswith(name) and tuple(written) == figures, name
    assert of(connections.PINGS) == of(websocket_limits.MESSAGES)
