"""Writes many rows in one statement. The ORM's own `bulk_create` and `bulk_update` cost several times as much a row."""

from collections.abc import Callable, Sequence
from typing import Any

from django.db import connection, connections, models

from core.stamps import Stamped, new_stamp

_AS_IT_IS = ("BigAutoField", "BigIntegerField", "IntegerField", "BinaryField", "CharField", "TextField")


def insert_new(rows: Sequence[models.Model]) -> None:
    """A row that would break a unique index is left out. The rows are not told their ids."""
    if not rows:
        return
    meta, quote = rows[0]._meta, connection.ops.quote_name
    fields = [field for field in meta.concrete_fields if not field.primary_key]
    names = ", ".join(quote(str(field.column)) for field in fields)
    source = f"SELECT * FROM {_unnest(fields)}" if _has_arrays() else f"VALUES ({', '.join(['%s'] * len(fields))})"
    _run(f"INSERT INTO {quote(meta.db_table)} ({names}) {source} ON CONFLICT DO NOTHING", fields, rows)


def update(rows: Sequence[models.Model], field_names: Sequence[str]) -> None:
    """Each row at most once. One that has been removed meanwhile is passed over."""
    if not rows:
        return
    if isinstance(rows[0], Stamped) and rows[0].is_news(field_names):
        field_names = [*field_names, "stamp"]
        for row in rows:
            vars(row)["stamp"] = new_stamp()
    meta, quote = rows[0]._meta, connection.ops.quote_name
    by_name = {field.name: field for field in meta.concrete_fields}
    fields, table = [*(by_name[name] for name in field_names), meta.pk], quote(meta.db_table)
    *columns, key = names = [quote(str(field.column)) for field in fields]
    if _has_arrays():
        changes = ", ".join(f"{column} = given.{column}" for column in columns)
        where = f"FROM {_unnest(fields)} AS given ({', '.join(names)}) WHERE {table}.{key} = given.{key}"
    else:
        changes, where = ", ".join(f"{column} = %s" for column in columns), f"WHERE {key} = %s"
    _run(f"UPDATE {table} SET {changes} {where}", fields, rows)


def _has_arrays() -> bool:
    return connection.vendor == "postgresql"


def _unnest(fields: Sequence["models.Field[Any, Any]"]) -> str:
    types = [str(field.db_type(connection)).partition("(")[0] for field in fields]
    return f"unnest({', '.join(f'%s::{name}[]' for name in types)})"


def _run(sql: str, fields: Sequence["models.Field[Any, Any]"], rows: Sequence[models.Model]) -> None:
    columns = [list(map(_reader(field), rows)) for field in fields]
    with connection.cursor() as cursor:
        if _has_arrays():
            cursor.execute(sql, columns)
        else:
            cursor.executemany(sql, list(zip(*columns, strict=True)))


def _reader(field: "models.Field[Any, Any]") -> Callable[[models.Model], Any]:
    name, database = field.attname, connections["default"]
    if field.get_internal_type() in _AS_IT_IS:
        return lambda row: getattr(row, name)
    return lambda row: field.get_db_prep_save(getattr(row, name), database)
