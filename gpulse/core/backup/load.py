"""Replaces the database's schema and rows with those of a backup, in one transaction."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from django.apps import apps
from django.contrib.contenttypes.models import ContentType
from django.core.management import call_command
from django.db import DatabaseError, OperationalError, connection, models, transaction
from django.db.migrations.executor import MigrationExecutor

from gpulse.common.errors import InputError
from gpulse.core.backup import archive, schema
from gpulse.core.backup.columns import columns_of
from gpulse.core.db.locks import exclusive
from gpulse.core.secrets import KEY_CHECK

_BATCH_SIZE = 200
_LOCK_SECONDS = 60
# A restore holds the locks of these jobs. Each job reads, computes and then writes, so one that ran across a restore
# would write results from the old data into the new.
_JOB_LOCKS = ("migrate", "evaluation", "history", "incident-charts", "run-charts", "capacity")
_BOOKKEEPING = ("django_migrations", "django_content_type", "auth_permission", "core_heartbeat")


def restore(
    path: Path, header: archive.BackupHeader, *, replace: bool, before: Callable[[], None], finish: Callable[[], None]
) -> int:
    """Restore a backup, and return its number of rows.

    `before` is called once the old data is locked. `finish` is called on the newest schema, before the commit.
    """
    if unknown := schema.unknown_migrations(header.migrations):
        raise InputError(f"{path} is from a newer gpulse ({header.release}, with {unknown[0]}); upgrade gpulse first")
    with _exclusive_transaction():
        old = _own_tables()
        _lock(old)
        if not replace and (table := next(filter(_has_data, old), None)):
            raise InputError(f"the database already has data (in {table}); add --replace to discard all of it")
        before()
        with connection.cursor() as cursor:
            for table in old:
                cursor.execute(f"DROP TABLE {schema.quote(table)}{' CASCADE' * (connection.vendor == 'postgresql')}")
        _migrate_to(header.migrations)
        rows = _load_rows(path, header)
        connection.check_constraints()  # PostgreSQL cannot alter a table that has deferred checks pending
        ContentType.objects.clear_cache()
        call_command("migrate", verbosity=0, skip_checks=True)
        finish()
    return rows


@contextmanager
def _exclusive_transaction() -> Iterator[None]:
    with ExitStack() as stack:
        for name in _JOB_LOCKS:
            stack.enter_context(exclusive(name, wait=True))
        # SQLite can change a schema in a transaction only if its constraint checks were turned off beforehand.
        stack.enter_context(connection.constraint_checks_disabled())
        stack.enter_context(transaction.atomic())
        if connection.vendor == "postgresql":
            stack.enter_context(connection.cursor()).execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        yield


def _own_tables() -> list[str]:
    """Return gpulse's tables, including those that a newer release added, so that a restore can undo an upgrade."""
    migrated, ours = {app for app, _ in schema.applied_migrations()}, {app.label for app in apps.get_app_configs()}
    if migrated - ours and "fleet" not in migrated:
        raise InputError("this database belongs to another application; give gpulse one of its own")
    prefixes = tuple(f"{label}_" for label in {"django", *migrated, *ours})
    return [table for table in connection.introspection.table_names() if table.startswith(prefixes)]


def _lock(tables: list[str]) -> None:
    """Lock all the tables at once on PostgreSQL.

    Each attempt times out quickly, before PostgreSQL would detect a deadlock and abort the ingest of a report.
    """
    if connection.vendor != "postgresql" or not tables:
        return
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            with transaction.atomic(), connection.cursor() as cursor:
                cursor.execute("SET LOCAL lock_timeout = '300ms'")
                cursor.execute(f"LOCK TABLE {', '.join(map(schema.quote, tables))}")
                cursor.execute("SET LOCAL lock_timeout = 0")
            return
        except OperationalError:
            time.sleep(0.1)
    raise InputError("the database stayed busy for a minute, perhaps with a backup; try again, or stop the server")


def _has_data(table: str) -> bool:
    if table in _BOOKKEEPING:
        return False
    condition = f" WHERE name <> '{KEY_CHECK}'" if table == "core_setting" else ""
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT 1 FROM {schema.quote(table)}{condition} LIMIT 1")
        return cursor.fetchone() is not None


def _migrate_to(migrations: list[schema.Migration]) -> None:
    executor = MigrationExecutor(connection)
    everything = executor.migration_plan(executor.loader.graph.leaf_nodes(), clean_start=True)
    plan = [(step, backwards) for step, backwards in everything if (step.app_label, step.name) in migrations]
    executor.migrate(migrations, plan=plan)


def _load_rows(path: Path, header: archive.BackupHeader) -> int:
    expected, rows = schema.models_at(header.migrations), 0
    records, loader = archive.read(path), None
    if next(records) != header:
        raise InputError(f"{path} changed while it was being read")
    for record in records:
        if isinstance(record, archive.TableHeader) and record.table in expected:
            if loader:
                loader.close()
            loader = _TableLoader(expected.pop(record.table), record)
        elif isinstance(record, list) and loader:
            loader.add(record)
            rows += 1
        else:
            raise InputError(f"{path} has a table that its own migrations do not create")
    if expected or not loader:
        raise InputError(f"{path} lacks a table that its own migrations create")
    loader.close()
    return rows


class _TableLoader:
    """Loads one table with plain INSERTs, because the ORM would overwrite `auto_now_add` fields."""

    def __init__(self, model: type[models.Model], table: archive.TableHeader) -> None:
        by_name = {column.name: column for column in columns_of(model)}
        if sorted(by_name) != sorted(table.columns):
            raise InputError(f"the backup's {table.table} has other columns than its own migrations create")
        self._model, self._table = model, table
        self._columns = [by_name[name] for name in table.columns]
        self._rows: list[archive.Row] = []
        with connection.cursor() as cursor:  # rows that a migration inserted are in the backup too
            cursor.execute(f"DELETE FROM {schema.quote(table.table)}")

    def add(self, row: archive.Row) -> None:
        self._rows.append(row)
        if len(self._rows) >= _BATCH_SIZE:
            self._flush()

    def close(self) -> None:
        self._flush()
        schema.restore_id_sequence(self._model, self._table.last_id)

    def _flush(self) -> None:
        names, placeholders = ", ".join(map(schema.quote, self._table.columns)), ", ".join(["%s"] * len(self._columns))
        try:
            values = [
                [column.to_database(value) for column, value in zip(self._columns, row, strict=True)]
                for row in self._rows
            ]
            with connection.cursor() as cursor:
                cursor.executemany(
                    f"INSERT INTO {schema.quote(self._table.table)} ({names}) VALUES ({placeholders})", values
                )
        except (DatabaseError, ValueError, TypeError, ArithmeticError) as error:
            reason = str(error).strip().partition("\n")[0][:200]
            raise InputError(
                f"nothing was restored, since a row of {self._table.table} was refused: {reason}"
            ) from None
        self._rows = []
