"""`failing-jobs`: many of a serverless endpoint's recent jobs have failed."""

from endpoints.serverless.problems import from_log
from endpoints.serverless.queue_record import FAILURE_WINDOW
from endpoints.serverless.view import ServerlessView
from endpoints.serverless.worker_logs import analyse_logs
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleContext, RuleVerdict
from gpulse.alerts.rules.lost_replicas import endpoint_subject
from gpulse.common.durations import describe_duration

_CLEAR_SHARE = 0.1


class FailingJobs:
    name = "failing-jobs"
    waits_for_pending = True

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        return {
            endpoint_subject(endpoint): _verdict(endpoint.serverless, context)
            for endpoint in context.snapshot.endpoints
            if endpoint.serverless
        }


def _verdict(endpoint: ServerlessView, context: RuleContext) -> RuleVerdict:
    failed, ended = endpoint.recent_jobs
    if not ended or endpoint.row.platform.why_unknown(context.now, endpoint.timing.interval):
        return NoFinding.CANNOT_TELL
    if not endpoint.is_failing:
        return NoFinding.CLEAR if failed <= _CLEAR_SHARE * ended else NoFinding.CANNOT_TELL
    shown = analyse_logs([log for log in endpoint.details.logs if context.now - log.at < FAILURE_WINDOW], endpoint)
    logged = from_log(shown)
    return AlertFinding(
        cause=logged.cause if logged else "unknown",
        severity=Severity.WARNING,
        summary=f"{endpoint.row.name} has failed {failed} of its last {ended} jobs"
        + (f": {logged.summary}" if logged else ""),
        evidence=[
            f"That is {failed / ended:.0%} of those that ended in the last {describe_duration(FAILURE_WINDOW)}."
            " A job that fails is still billed.",
            *(logged.evidence if logged else ["Its workers' logs show no cause."] * bool(shown.log)),
            *endpoint.details.notes,
        ],
        fix=logged.fix if logged else "Read a failed job's error in RunPod's console, and check what its client sends.",
        snippet=logged.snippet if logged else "",
        figures={"failed": failed, "ended": ended},
        log_lines=shown.lines,
        endpoint=endpoint.row.name,
    )
