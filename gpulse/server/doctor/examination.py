"""All the checks of a server."""

from collections.abc import Iterator
from functools import partial

from gpulse.agent.doctor.lines import Check, Line, Status, problem, run_checks
from gpulse.common.errors import InputError
from gpulse.server.startup import load_django


def examine_server() -> list[Line]:
    try:
        load_django()
    except InputError as error:
        return [problem("settings", str(error), "Correct that variable. Nothing else can be checked until then.")]
    except OSError as error:
        return [problem("secret key", f"cannot read {error.filename}: {error.strerror}", "Run this as gpulse's user.")]
    from django.conf import settings
    from django.utils import timezone

    from gpulse.server.doctor import broker, reach, storage, work

    lines = run_checks(
        {
            "data folder": storage.check_data_folder,
            "database": partial(_with_database, storage.check_database),
            "Redis": partial(broker.check_redis, settings.REDIS_URL, settings.AGENT_BROKER_URL),
        }
    )
    well = {line.check for line in lines if line.status is not Status.PROBLEM}
    if "migrations" not in well:
        return lines + run_checks({"public URL": partial(reach.check_public_url, settings.PUBLIC_URL)})
    checks: dict[str, Check] = {
        "public URL": lambda: reach.check_public_url(settings.PUBLIC_URL, _served_url()),
        "evaluation": lambda: work.check_parts(timezone.now()),
        "receivers": lambda: work.check_receivers(timezone.now()),
        "exporters": work.check_exporters,
        **({"endpoints": reach.check_endpoints} if "secret key" in well else {}),
    }
    return lines + run_checks({name: partial(_with_database, check) for name, check in checks.items()})


def _served_url() -> str:
    """Empty unless other machines can use it."""
    from gpulse.alerts.incidents.links import load_served_url, usable_link

    return usable_link(load_served_url(), is_receiver_local=False) or ""


def _with_database(check: Check) -> Iterator[Line]:
    from django.db import connection

    try:
        yield from check()
    finally:
        connection.close()  # this thread's own
