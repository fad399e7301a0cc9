"""`apply-failed`: the server started without its fleet file, so its settings are not the intended ones."""

from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleContext, RuleVerdict

_SUBJECT = "gpulse"


class ApplyFailed:
    name = "apply-failed"
    waits_for_pending = False

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        if not context.apply_error:
            return {_SUBJECT: NoFinding.CLEAR}
        finding = AlertFinding(
            cause="fleet-file-refused",
            severity=Severity.WARNING,
            summary=f"gpulse could not apply its fleet file: {context.apply_error}",
            evidence=["No part of the file was applied. gpulse runs with the settings that it had before."],
            fix="Correct the file (with Helm, the `fleet` value), or what it conflicts with. Then apply it again.",
        )
        return {_SUBJECT: finding}
