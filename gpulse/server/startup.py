"""What every server-side command does first: the data folder, the secret key, Django, and the schema."""

import itertools
import logging
import os
import resource
import secrets
import time
import warnings
from pathlib import Path

import django

from gpulse import environment
from gpulse.common.errors import InputError

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 2
_ATTEMPTS_PER_LOG_LINE = 30


def set_up_django(*, generate_key: bool) -> None:
    try:
        environment.data_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        if generate_key and not environment.secret_key():
            _generate_key()
    except OSError as error:
        raise InputError(f"cannot use the data folder {environment.data_dir()}: {error.strerror}") from None
    if not generate_key and not environment.text("GPULSE_SECRET_KEY"):
        raise InputError("set GPULSE_SECRET_KEY, to the same long random text on every gpulse machine")
    load_django()


def load_django() -> None:
    """By itself, for the commands that must create nothing."""
    os.environ["DJANGO_SETTINGS_MODULE"] = "gpulse.settings"
    # WhiteNoise serves files synchronously. Django copes under ASGI, but says so each time.
    warnings.filterwarnings("ignore", "StreamingHttpResponse must consume synchronous iterators")
    django.setup()


def raise_open_file_limit() -> None:
    """The usual soft limit, 1,024 files, is fewer than a large fleet's agents open, or its probes when many hang."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def missing_database() -> Path | None:
    """A SQLite file that is not there, and that connecting would create."""
    from django.db import connection

    path = Path(connection.settings_dict["NAME"])
    return path if connection.vendor == "sqlite" and not path.exists() else None


def _generate_key() -> None:
    """Linked into place, so that of two commands that start together both end up with the same key."""
    path = environment.secret_key_file()
    draft = path.with_suffix(f".{os.getpid()}")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(secrets.token_urlsafe(48) + "\n")
        file.flush()
        os.fsync(file.fileno())
    try:
        os.link(draft, path)
    except FileExistsError:
        pass
    finally:
        draft.unlink()


def open_database(*, generate_key: bool = True, needs_secrets: bool = True) -> None:
    set_up_django(generate_key=generate_key)
    _migrate(needs_secrets=needs_secrets)


def open_database_for_server(*, generate_key: bool = True) -> None:
    """Also start the watchdog. With receivers to tell, wait for a database that is away, and do not exit."""
    set_up_django(generate_key=generate_key)
    from django.db import connection

    from gpulse.alerts.watchdog.monitor import Watchdog
    from gpulse.core.db.outages import classify_outage
    from gpulse.core.db.query_deadlines import limit_query_time

    watchdog = Watchdog()
    if has_receivers := bool(watchdog.reader.last_known.receivers):
        watchdog.start()
    for attempt in itertools.count():
        try:
            _migrate(needs_secrets=True)
            break
        except InputError as error:
            if not (has_receivers and classify_outage(error.__context__)):
                raise
            if attempt % _ATTEMPTS_PER_LOG_LINE == 0:
                logger.error("Waiting to start, because gpulse %s", error)
        watchdog.note_failed_start()
        connection.close()
        time.sleep(_RETRY_SECONDS)
    limit_query_time()
    if not has_receivers:
        watchdog.start()


def _migrate(*, needs_secrets: bool) -> None:
    from django.core.management import call_command
    from django.db import DatabaseError

    from endpoints.register import encrypt_stored_queries
    from gpulse.core.db.locks import exclusive
    from gpulse.core.secrets import check_secret_key

    try:
        with exclusive("migrate", wait=True):
            call_command("migrate", verbosity=0, skip_checks=True)
            if needs_secrets:
                check_secret_key()
                encrypt_stored_queries()
    except DatabaseError as error:
        raise InputError(f"cannot use the database: {str(error).strip().splitlines()[0]}") from None
