"""Prepares the data directory, the secret key, Django and the database schema for a server-side command."""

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
from gpulse.core.runtime.interpreter import collect_less_often

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 2
_ATTEMPTS_PER_LOG_LINE = 30


def set_up_django(*, generate_key: bool) -> None:
    """Create the data directory and, if asked, a secret key. Then set up Django."""
    try:
        environment.data_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        if generate_key and not environment.secret_key():
            _generate_key()
    except OSError as error:
        raise InputError(f"cannot use the data directory {environment.data_dir()}: {error.strerror}") from None
    if not generate_key and not environment.text("GPULSE_SECRET_KEY"):
        raise InputError("set GPULSE_SECRET_KEY, to the same long random text on every gpulse machine")
    load_django()


def load_django() -> None:
    """Set up Django without creating any file."""
    os.environ["DJANGO_SETTINGS_MODULE"] = "gpulse.settings"
    # WhiteNoise serves files synchronously. That works under ASGI, but Django warns about it each time.
    warnings.filterwarnings("ignore", "StreamingHttpResponse must consume synchronous iterators")
    # NumPy would otherwise start a thread for each core, which gpulse's small arrays never need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    collect_less_often()
    django.setup()


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files to the hard limit.

    The usual 1,024 is too few for the connections of a large fleet's agents, or for its probes when many hang.
    """
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def missing_database() -> Path | None:
    """Return the SQLite file's path if the file does not exist, in which case connecting would create it."""
    from django.db import connection

    path = Path(connection.settings_dict["NAME"])
    return path if connection.vendor == "sqlite" and not path.exists() else None


def _generate_key() -> None:
    """Write a new secret key file. It is hard-linked into place, so that concurrent commands end up with one key."""
    path = environment.secret_key_file()
    temporary = path.with_suffix(f".{os.getpid()}")
    with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(secrets.token_urlsafe(48) + "\n")
        file.flush()
        os.fsync(file.fileno())
    try:
        os.link(temporary, path)
    except FileExistsError:
        pass
    finally:
        temporary.unlink()


def open_database(*, generate_key: bool = True, needs_secrets: bool = True) -> None:
    """Set up Django and apply pending migrations."""
    set_up_django(generate_key=generate_key)
    _migrate(needs_secrets=needs_secrets)


def open_database_for_server(*, generate_key: bool = True) -> None:
    """Set up Django, apply pending migrations and start the watchdog.

    If the database is unavailable and the watchdog has receivers to notify, wait for the database instead of exiting.
    """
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
    from django.db import DatabaseError, connection
    from django.db.migrations.executor import MigrationExecutor

    from endpoints.service import encrypt_stored_queries
    from gpulse.core.db.locks import exclusive
    from gpulse.core.secrets import check_secret_key

    try:
        with exclusive("migrate", wait=True):
            executor = MigrationExecutor(connection)
            if executor.migration_plan(executor.loader.graph.leaf_nodes()):
                call_command("migrate", verbosity=0, skip_checks=True)
            if needs_secrets:
                check_secret_key()
                encrypt_stored_queries()
    except DatabaseError as error:
        raise InputError(f"cannot use the database: {str(error).strip().splitlines()[0]}") from None
