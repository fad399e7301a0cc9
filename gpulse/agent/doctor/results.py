"""The result of a doctor check, and a runner that stops a hung check from blocking the others."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from gpulse.agent.errors import AgentError

DEADLINE_SECONDS = 30
TIMEOUT_SECONDS = 5  # for one request


class CheckStatus(StrEnum):
    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"


@dataclass(frozen=True)
class CheckResult:
    check: str
    status: CheckStatus
    detail: str
    fix: str | None = None


DoctorCheck = Callable[[], Iterable[CheckResult]]


def ok(check: str, detail: str) -> CheckResult:
    return CheckResult(check, CheckStatus.OK, detail)


def warning(check: str, detail: str, fix: str) -> CheckResult:
    return CheckResult(check, CheckStatus.WARNING, detail, fix)


def problem(check: str, detail: str, fix: str) -> CheckResult:
    return CheckResult(check, CheckStatus.PROBLEM, detail, fix)


def run_checks(checks: Mapping[str, DoctorCheck], deadline_seconds: float = DEADLINE_SECONDS) -> list[CheckResult]:
    """Run all checks concurrently, and return their results in order.

    A check that misses the deadline is abandoned and reported as a problem. The results that it had already produced
    are kept.
    """
    results_by_check: dict[str, list[CheckResult]] = {name: [] for name in checks}

    def run(name: str) -> None:
        try:
            for result in checks[name]():
                results_by_check[name].append(result)
        except AgentError as error:
            results_by_check[name].append(problem(name, str(error), "Correct that, and run this again."))
        except Exception as error:  # only the type is shown, because the message may quote a secret
            detail = f"it could not be checked ({type(error).__name__})"
            results_by_check[name].append(
                problem(name, detail, "Fix the other problems first. If there are none, report this.")
            )

    threads = {name: threading.Thread(target=run, args=[name], name=name, daemon=True) for name in checks}
    deadline, results = time.monotonic() + deadline_seconds, []
    for thread in threads.values():
        thread.start()
    for name, thread in threads.items():
        thread.join(max(0, deadline - time.monotonic()))
        is_late = thread.is_alive()
        results += results_by_check[name]
        if is_late:
            fix = "Look for a dead network mount, a name server that does not respond, or a frozen service."
            results.append(problem(name, f"the check did not finish within {deadline_seconds:g} s", fix))
    return results
