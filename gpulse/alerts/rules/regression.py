"""`regression`: a deploy has made an endpoint worse at like load. `endpoints.changes.job` gives the verdict."""

from endpoints.changes.result import Regression
from endpoints.changes.verdict import describe_figure, describe_size, names_with
from endpoints.snapshot import EndpointView
from gpulse.alerts.models import Severity
from gpulse.alerts.rule_kinds import REGRESSION
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleContext, RuleVerdict
from gpulse.protocol.changes import FIGURE_TITLES, Verdict

_CAUSES = {"errors": "more-errors", "itl": "slower-itl", "ttft": "slower-ttft", "kv_capacity": "less-kv-capacity"}


class RegressionRule:
    name = REGRESSION
    waits_for_pending = False

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        endpoints = context.endpoints_to_check(self, lambda endpoint: endpoint.row.regressions)
        ids = {endpoint.row.pk for endpoint in endpoints}
        verdicts: dict[str, RuleVerdict] = {
            incident.subject: NoFinding.CLEAR for incident in context.incidents_of(self) if incident.endpoint_pk in ids
        }
        for endpoint in endpoints:
            for regression in endpoint.row.regressions:
                subject = f"deploy:{regression.deploy_id}"
                if regression.is_expired:  # leaving it out closes its incident without claiming a recovery
                    verdicts.pop(subject, None)
                else:
                    verdicts[subject] = _finding(endpoint, regression)
        return verdicts


def _finding(endpoint: EndpointView, regression: Regression) -> AlertFinding:
    assessment, name = regression.assessment, endpoint.row.name
    figures, worse = assessment.figures.by_name(), names_with(assessment.figures, Verdict.WORSE)
    first = max(worse, key=lambda key: (key == "errors", key != "kv_capacity", figures[key].change_percent))
    size = describe_size(figures[first].change_percent or 0)
    what = f"{name} fails more requests" if first == "errors" else f"{name}'s {FIGURE_TITLES[first]} is {size}"
    return AlertFinding(
        cause=_CAUSES[first],
        severity=Severity.WARNING,
        summary=f"{what} since a change. {'. '.join(regression.changes)}",
        evidence=[describe_figure(key, figures[key]) for key in worse],
        fix=" ".join([*assessment.way_back, "If the loss is intended, acknowledge this incident."]),
        figures={
            "change_id": regression.change_id,
            **{f"{key}_change_percent": figures[key].change_percent for key in worse},
        },
        endpoint=name,
        since=regression.began_at,
    )
