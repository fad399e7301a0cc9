"""`probes-failing`: a worker's probe process cannot start or keeps dying, so its targets are not watched."""

from datetime import timedelta

from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleContext, RuleVerdict
from gpulse.core.heartbeats import is_recent
from probes.process import CRASH_LOOP

_SUBJECT = "gpulse"
_MAX_PAUSE = timedelta(minutes=2)  # longer than the time between two failures of a crash loop


class ProbesFailing:
    name = "probes-failing"
    waits_for_pending = True
    is_urgent = True

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        failure = context.heartbeats.get(CRASH_LOOP)
        if failure is None or not is_recent(failure.at, context.now, _MAX_PAUSE):
            return {_SUBJECT: NoFinding.CLEAR}
        finding = AlertFinding(
            cause="probe-process",
            severity=Severity.CRITICAL,
            summary="gpulse cannot probe: its probe process keeps failing",
            evidence=["An outage of an endpoint, a platform or a dcgm-exporter may go unseen. Agents still report."],
            fix="Read the log of each worker, or of `gpulse up`, and check its limits on memory and processes.",
        )
        return {_SUBJECT: finding}
