"""Measures the skew of a node's clock from the times at which its reports were sent."""

from datetime import UTC, datetime, timedelta

from fleet.models import Node
from gpulse.protocol.envelope import Envelope
from gpulse.protocol.report import Report

TOLERANCE = timedelta(seconds=2)
_MAX_DELAY_SECONDS = 300
_JUST_SENT_SECONDS = 1.5
_MIN_STEP_SECONDS = 60
_AGREEMENT = timedelta(milliseconds=250)

# By node: when a report that seemed to show a slow clock was sent, and the error that it showed.
_unconfirmed_skews: dict[int, tuple[datetime, timedelta]] = {}


def check_clock(node: Node, envelope: Envelope, now: datetime, queued_seconds: float) -> None:
    """Update the node's `clock_error`. `queued_seconds` is the longest that the report can have waited in Redis."""
    sent_at = datetime.fromtimestamp(envelope.sent_at_ms / 1000, UTC)
    error, unconfirmed = sent_at - now, _unconfirmed_skews.pop(node.pk, None)
    # Ignore small changes, so that a repeated report gets the same time as its first copy.
    if abs(error - node.clock_error) <= TOLERANCE:
        return
    was_set_back = node.report is not None and sent_at.timestamp() < node.report.taken_at
    # A delayed report also looks like a slow clock, but two reports are not delayed by the same amount. So the skew is
    # accepted only once a second report confirms it.
    if not was_set_back and 0 < (node.clock_error - error).total_seconds() < _MAX_DELAY_SECONDS + queued_seconds:
        if queued_seconds > _JUST_SENT_SECONDS:
            return
        if unconfirmed is None or abs(error - unconfirmed[1]) > _AGREEMENT:
            _unconfirmed_skews[node.pk] = sent_at, error
            return
        if sent_at - unconfirmed[0] < TOLERANCE:
            _unconfirmed_skews[node.pk] = unconfirmed
            return
    node.clock_error = error if abs(error) > TOLERANCE else timedelta(0)


def with_events_redated(node: Node, report: Report) -> Report:
    """Return the report, with its events shifted forward if the node's clock jumped forward just after them.

    Otherwise those events would seem to be long past.
    """
    last = node.report
    if last is None or not report.events or (report.run_id, report.sequence) != (last.run_id, last.sequence + 1):
        return report
    expected_at = last.taken_at + report.interval_seconds
    if (step_seconds := report.taken_at - expected_at) < _MIN_STEP_SECONDS:
        return report
    events = [
        event.model_copy(update={"at": event.at + step_seconds}) if event.at <= expected_at else event
        for event in report.events
    ]
    return report.model_copy(update={"events": events})


def start_time(node: Node, node_timestamp: float, stored: datetime | None) -> datetime:
    """Return when an engine started, by the server's clock.

    An agent dates a launch only once, and its clock may have jumped since, so `stored` is kept if the new result
    differs greatly from it.
    """
    started_at = node.to_server_time(node_timestamp)
    return stored if stored and abs(started_at - stored).total_seconds() > _MAX_DELAY_SECONDS else started_at
