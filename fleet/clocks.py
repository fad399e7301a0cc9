"""Measures how wrong a node's clock is, from the times at which its reports were sent."""

from datetime import UTC, datetime, timedelta

from agent.wire import Envelope
from fleet.models import Node

TOLERANCE = timedelta(seconds=2)
_LONGEST_DELAY_SECONDS = 300
_JUST_SENT_SECONDS = 1.5
_AGREEMENT = timedelta(milliseconds=250)

# By node: when a report that seemed to show a slow clock was sent, and the error that it showed.
_doubts: dict[int, tuple[datetime, timedelta]] = {}


def check_clock(node: Node, envelope: Envelope, now: datetime, queued_seconds: float) -> None:
    """`queued_seconds` is the longest that the report can have waited in Redis."""
    sent_at = datetime.fromtimestamp(envelope.sent_at_ms / 1000, UTC)
    error, doubt = sent_at - now, _doubts.pop(node.pk, None)
    # Kept steady, so that a repeated report gets the same time as its first copy.
    if abs(error - node.clock_error) <= TOLERANCE:
        return
    # A report that we kept waiting looks like a slow clock too. But the next one does not wait just as long.
    if 0 < (node.clock_error - error).total_seconds() < _LONGEST_DELAY_SECONDS + queued_seconds:
        if queued_seconds > _JUST_SENT_SECONDS:
            return
        if doubt is None or abs(error - doubt[1]) > _AGREEMENT:
            _doubts[node.pk] = sent_at, error
            return
        if sent_at - doubt[0] < TOLERANCE:
            _doubts[node.pk] = doubt
            return
    node.clock_error = error if abs(error) > TOLERANCE else timedelta(0)
