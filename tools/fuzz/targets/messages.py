"""Fuzzes what anyone who can reach the broker or the port may send: a Celery message, an envelope or a report."""

import base64
import json
import random
import zlib
from functools import cache

from pydantic import ValidationError

from fleet.ingest.queue import unwrap
from fleet.ingest.reports import ReportRefusal, open_envelope
from gpulse.protocol.envelope import MAX_COMPRESSED_BYTES, REPORT_TASK, Envelope
from gpulse.protocol.report import Report
from gpulse.protocol.report_size import report_json
from tests.upgrades.reports import full_report, least_report
from tools.fuzz.mutations import with_odd_numbers, with_odd_values

_AT = 1_767_225_600
_ZLIB = "application/x-gzip"  # as Celery names it


@cache
def seeds() -> list[bytes]:
    reports = [json.dumps(least_report("gpu-1", _AT)), report_json(full := full_report("gpu-1", _AT))]
    reports.append(full.model_dump_json(exclude_none=True))
    envelope = Envelope.seal("gpu-1", "key", reports[0], _AT).model_dump_json().encode()
    return [*map(str.encode, reports), envelope, _body(envelope), _message(_body(envelope))]


def mutate(data: bytes, choices: random.Random) -> bytes | None:
    return choices.choice([with_odd_numbers, with_odd_values])(data, choices) if choices.random() < 0.3 else None


def check(data: bytes) -> None:
    """Try the data as each layer in turn, since random bytes would seldom get through base64."""
    posted, queued = open_envelope(data), unwrap(_message(_body(data)))
    unpacked = unwrap(_message(zlib.compress(_body(data)), compression=_ZLIB))
    assert unpacked == queued or len(_body(data)) > MAX_COMPRESSED_BYTES
    for outcome in (posted, queued, unwrap(data), unwrap(_message(data)), unwrap(_message(data, compression=_ZLIB))):
        if isinstance(outcome, ReportRefusal):
            assert outcome.detail.isprintable() and len(outcome.detail) < 500, "a refusal is one short line"
        else:
            assert not outcome.is_signed_with("another key")
    if isinstance(posted, Envelope):
        assert queued == posted, "the two transports read it differently"
    try:
        report = Report.model_validate_json(data)
    except ValidationError:
        return
    assert Report.model_validate_json(report_json(report)) == report


def _body(envelope: bytes) -> bytes:
    return b"[[" + envelope + b"], {}, {}]"


def _message(body: bytes, **headers: str) -> bytes:
    return json.dumps({"headers": {"task": REPORT_TASK} | headers, "body": base64.b64encode(body).decode()}).encode()
