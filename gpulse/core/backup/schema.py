"""Looks up the tables that a given set of migrations creates, and reads and sets their id sequences."""

from collections.abc import Collection

from django.db import connection, models
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.db.models.fields import AutoFieldMixin

Migration = tuple[str, str]


def applied_migrations() -> list[Migration]:
    return sorted(MigrationRecorder(connection).applied_migrations())


def unknown_migrations(migrations: Collection[Migration]) -> list[str]:
    known = MigrationLoader(None).graph.nodes
    return [".".join(migration) for migration in migrations if migration not in known]


def pending_migrations(migrations: Collection[Migration]) -> list[str]:
    return [".".join(migration) for migration in MigrationLoader(None).graph.nodes if migration not in migrations]


def models_at(migrations: Collection[Migration]) -> dict[str, type[models.Model]]:
    """Return the models as of these migrations by table name, including many-to-many tables."""
    apps = MigrationLoader(None).project_state(list(migrations)).apps
    all_models = apps.get_models(include_auto_created=True)
    tables = {model._meta.db_table: model for model in all_models if model._meta.managed and not model._meta.proxy}
    return dict(sorted(tables.items()))


def quote(name: str) -> str:
    return connection.ops.quote_name(name)


def last_id(model: type[models.Model]) -> int | None:
    """Return the last value of the model's id sequence, or None if it has none."""
    if not isinstance(key := model._meta.pk, AutoFieldMixin):
        return None
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            query = "SELECT pg_sequence_last_value(pg_get_serial_sequence(%s, %s))"
            cursor.execute(query, [quote(model._meta.db_table), key.column])
        else:
            cursor.execute("SELECT max(seq) FROM sqlite_sequence WHERE name = %s", [model._meta.db_table])
        value: int | None = cursor.fetchone()[0]
    return value


def restore_id_sequence(model: type[models.Model], last: int | None) -> None:
    """Make new ids continue after `last`.

    History is keyed by id, so a new node that reused a removed node's id would inherit its charts.
    """
    if not isinstance(key := model._meta.pk, AutoFieldMixin):
        return
    highest = models.QuerySet(model).aggregate(highest=models.Max("pk"))["highest"]
    if not (last := max(last or 0, highest or 0)):
        return
    table = model._meta.db_table
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute("SELECT setval(pg_get_serial_sequence(%s, %s), %s)", [quote(table), key.column, last])
        else:
            cursor.execute("DELETE FROM sqlite_sequence WHERE name = %s", [table])
            cursor.execute("INSERT INTO sqlite_sequence (name, seq) VALUES (%s, %s)", [table, last])
