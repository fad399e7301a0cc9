"""Runs the checks of `gpulse doctor server`, skipping those that depend on a check that failed."""

from collections.abc import Iterator
from functools import partial

from gpulse.agent.doctor.results import CheckResult, CheckStatus, DoctorCheck, problem, run_checks
from gpulse.common.errors import InputError
from gpulse.server.startup import load_django


def check_server() -> list[CheckResult]:
    try:
        load_django()
    except InputError as error:
        return [problem("settings", str(error), "Correct that variable. Nothing else can be checked until then.")]
    except OSError as error:
        return [problem("secret key", f"cannot read {error.filename}: {error.strerror}", "Run this as gpulse's user.")]
    from django.conf import settings
    from django.utils import timezone

    from gpulse.server.doctor import broker, connectivity, progress, storage

    lines = run_checks(
        {
            "data directory": storage.check_data_directory,
            "database": partial(_with_database, storage.check_database),
            "Redis": partial(broker.check_redis, settings.REDIS_URL, settings.AGENT_BROKER_URL),
        }
    )
    passed = {line.check for line in lines if line.status is not CheckStatus.PROBLEM}
    if "migrations" not in passed:
        return lines + run_checks({"public URL": partial(connectivity.check_public_url, settings.PUBLIC_URL)})
    checks: dict[str, DoctorCheck] = {
        "public URL": lambda: connectivity.check_public_url(settings.PUBLIC_URL, _served_url()),
        "evaluation": lambda: progress.check_heartbeats(timezone.now()),
        "receivers": lambda: progress.check_receivers(timezone.now()),
        "exporters": progress.check_exporters,
        **({"endpoints": connectivity.check_endpoints} if "secret key" in passed else {}),
    }
    return lines + run_checks({name: partial(_with_database, check) for name, check in checks.items()})


def _served_url() -> str:
    """Return the URL that the server listens on, or "" if other machines cannot use it."""
    from gpulse.alerts.incidents.links import load_served_url, usable_link

    return usable_link(load_served_url(), is_receiver_local=False) or ""


def _with_database(check: DoctorCheck) -> Iterator[CheckResult]:
    """Run a check, and then close the database connection that its thread opened."""
    from django.db import connection

    try:
        yield from check()
    finally:
        connection.close()
