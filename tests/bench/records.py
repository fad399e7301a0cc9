"""Requests and results made by hand, on no clock."""

from array import array

from gpulse.bench.load import Batch
from gpulse.bench.plan import Plan
from gpulse.bench.request_record import RequestRecord
from gpulse.bench.result import Result
from gpulse.bench.stats import result_fields


def answered(sent_at, *chunk_times, tokens=None, due_at=None, **fields):
    tokens = tokens or len(chunk_times)
    times = (sent_at if due_at is None else due_at, sent_at, sent_at, chunk_times[-1], array("d", chunk_times))
    return RequestRecord(
        10, tokens, *times, **{"prompt_tokens": 10, "completion_tokens": tokens, "succeeded": True} | fields
    )


def failed(at, error):
    return RequestRecord(10, 10, at, at, at, at, error=error)


def batch_of(exchanges, **fields):
    completed, seconds = (
        sum(exchange.succeeded for exchange in exchanges),
        max(exchange.ended_at for exchange in exchanges),
    )
    counts = {"completed": completed, "failed": len(exchanges) - completed}
    return Batch(len(exchanges), start=0, seconds=seconds, records=exchanges, **counts, **fields)


def result_of(batch, plan=None):
    return Result(**result_fields(batch, plan or Plan()))
