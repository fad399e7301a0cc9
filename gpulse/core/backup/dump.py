"""Writes a consistent snapshot of every table to a backup file, without migrating or blocking writers."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from django.db import connection, models, transaction
from django.utils import timezone

from gpulse.common.errors import InputError
from gpulse.common.version import gpulse_version
from gpulse.core.backup import archive, schema
from gpulse.core.backup.columns import columns_of
from gpulse.core.secrets import can_decrypt, stored_key_check

_BATCH_SIZE = 200


def back_up(path: Path, secret_key: str | None) -> int:
    """Write a backup, and return its number of rows.

    If `secret_key` is None, a restore needs the key from elsewhere.
    """
    if not (migrations := schema.applied_migrations()):
        raise InputError("the database is empty; set GPULSE_DATA_DIR or GPULSE_DATABASE_URL to the server's values")
    if unknown := schema.unknown_migrations(migrations):
        raise InputError(f"a newer gpulse has migrated this database ({unknown[0]}); back it up with that version")
    tables, rows = schema.models_at(migrations), 0

    def records(header: archive.BackupHeader) -> Iterator[archive.BackupHeader | archive.TableHeader | archive.Row]:
        nonlocal rows
        yield header
        for name, model in tables.items():
            columns = columns_of(model)
            yield archive.TableHeader(
                table=name, columns=[column.name for column in columns], last_id=schema.last_id(model)
            )
            # Bypass the model's manager, which may filter out some rows.
            all_rows: models.QuerySet[models.Model] = models.QuerySet(model)
            query = all_rows.order_by("pk").values_list(*(column.field.attname for column in columns))
            for row in query.iterator(_BATCH_SIZE):
                rows += 1
                yield [column.to_file(value) for column, value in zip(columns, row, strict=True)]

    with _snapshot(tables):
        if schema.applied_migrations() != migrations:
            raise InputError("the database is being migrated; try again when that is done")
        check = stored_key_check()
        if secret_key is not None and check and not can_decrypt(secret_key, check):
            raise InputError("the secret key is not this database's: set GPULSE_SECRET_KEY to it, or add --no-key")
        header = archive.BackupHeader(
            release=gpulse_version(),
            taken_at=timezone.now(),
            migrations=migrations,
            key_check=check,
            secret_key=secret_key or None,
        )
        archive.write(path, records(header))
    return rows


@contextmanager
def _snapshot(tables: Collection[str]) -> Iterator[None]:
    """Open a read-only transaction that sees the tables as they were at one moment."""
    if connection.vendor == "postgresql":
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 0")  # the disk may be slow
            # A table that a restore replaced after the snapshot began would look empty. This lock prevents that, and
            # blocks no ordinary write.
            cursor.execute(f"LOCK TABLE {', '.join(map(schema.quote, tables))} IN ACCESS SHARE MODE")
            yield
        return
    # `atomic` would take SQLite's only write lock, because the settings make transactions IMMEDIATE.
    with connection.cursor() as cursor:
        cursor.execute("BEGIN DEFERRED")
        try:
            yield
        finally:
            cursor.execute("ROLLBACK")
