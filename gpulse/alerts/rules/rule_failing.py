"""`rule-failing`: another rule keeps raising an error, or what it finds cannot be stored."""

from datetime import timedelta

from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleContext, RuleVerdict, is_urgent

_SUBJECT = "gpulse"


class RuleFailing:
    name = "rule-failing"
    waits_for_pending = True
    pending = timedelta(minutes=1)

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        if not context.failed_rules:
            return {_SUBJECT: NoFinding.CANNOT_TELL if context.failed_rules is None else NoFinding.CLEAR}
        names = ", ".join(sorted(rule.name for rule in context.failed_rules))
        finding = AlertFinding(
            cause="internal-error",
            severity=Severity.CRITICAL if any(map(is_urgent, context.failed_rules)) else Severity.WARNING,
            summary=f"gpulse cannot evaluate some of its rules: {names}",
            evidence=["Until they work again, their incidents neither open nor resolve. The other rules go on."],
            fix="Find the rule's traceback in gpulse's log, and report it as a bug.",
        )
        return {_SUBJECT: finding}
