"""Checks the data directory, the database, its migrations and the secret key."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from django.conf import settings
from django.db import Error, connection

from gpulse import environment
from gpulse.agent.doctor.results import CheckResult, ok, problem, warning
from gpulse.common.sizes import GIB, MIB, describe_size
from gpulse.core.backup import schema
from gpulse.core.secrets import can_decrypt, stored_key_check
from gpulse.server.startup import missing_database

_SETTINGS = "set GPULSE_DATA_DIR and GPULSE_DATABASE_URL to the server's values"


def check_data_directory() -> Iterator[CheckResult]:
    directory: Path = settings.DATA_DIR
    if not os.access(directory, os.F_OK):
        yield warning(
            "data directory", f"{directory} does not exist", f"The first start creates it. Otherwise, {_SETTINGS}."
        )
        return
    if os.access(directory, os.W_OK | os.X_OK):
        yield ok("data directory", f"{directory} is writable")
    else:
        yield problem(
            "data directory", f"{directory} is not writable", "Make gpulse's user its owner, and run this as that user."
        )
    free = shutil.disk_usage(directory).free
    detail, fix = f"{describe_size(free)} is free there", "Free some space, or shorten GPULSE_RAW_RETENTION."
    yield ok("disk", detail) if free >= GIB else (warning if free >= 100 * MIB else problem)("disk", detail, fix)


def check_database() -> Iterator[CheckResult]:
    if path := missing_database():
        yield problem("database", f"{path} does not exist", f"Run `gpulse up` to create it, or {_SETTINGS}.")
        return
    try:
        applied, key_check = schema.applied_migrations(), stored_key_check()
        is_read_only = _is_read_only()
    except Error as error:
        fix = "Check GPULSE_DATABASE_URL, and that the database runs. Restore a damaged SQLite file from a backup."
        yield problem("database", str(error).strip().partition("\n")[0][:300], fix)
        return
    if is_read_only:
        yield problem("database", "it is read-only", "Connect to the primary, or let gpulse's user write the file.")
    else:
        yield ok("database", f"{connection.display_name} responds")
    if unknown := schema.unknown_migrations(applied):
        fix = "Upgrade this installation, or restore a backup from before the upgrade."
        yield problem("migrations", f"a newer gpulse has applied {unknown[0]}", fix)
    elif pending := schema.pending_migrations(applied):
        fix = "Run `gpulse backup FILE`, then start or restart gpulse, which applies them."
        yield problem("migrations", f"{len(pending)} not applied yet, such as {pending[0]}", fix)
    else:
        yield ok("migrations", "all are applied")
    yield _check_secret_key(key_check)


def _is_read_only() -> bool:
    if connection.vendor == "sqlite":
        return not os.access(connection.settings_dict["NAME"], os.W_OK)
    with connection.cursor() as cursor:
        cursor.execute("SHOW transaction_read_only")
        return bool(cursor.fetchone()[0] == "on")


def _check_secret_key(key_check: str | None) -> CheckResult:
    key, file = environment.secret_key(), environment.secret_key_file()
    if key_check is None:
        return ok("secret key", "the database has not been given one yet")
    if not key or not can_decrypt(key, key_check):
        detail = (
            "it is not the one that this database was set up with"
            if key
            else f"none is set, and there is none in {file}"
        )
        fix = "Set GPULSE_SECRET_KEY to that key, which backups hold too. If it is lost, run `gpulse forget-secrets`."
        return problem("secret key", detail, fix)
    if not environment.text("GPULSE_SECRET_KEY") and file.stat().st_mode & 0o077:
        return warning("secret key", f"{file} is accessible to other users", f"Run `chmod 600 {file}`.")
    return ok("secret key", "it decrypts the stored credentials")
