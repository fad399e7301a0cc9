"""Row locks that keep deletes and concurrent writers from deadlocking, or from breaking a foreign key.

Whoever deletes a row locks it before the rows that depend on it. Whoever adds a dependent row first calls
`lock_against_deletion` on its parent. SQLite has one writer at a time, and needs neither.
"""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from django.core.exceptions import EmptyResultSet
from django.db import OperationalError, connection, transaction
from django.db.models import CASCADE, Model, QuerySet

T = TypeVar("T")

# Well under PostgreSQL's deadlock_timeout of 1 s, after which it would abort either side.
_LOCK_TIMEOUT = "200ms"
_MAX_ATTEMPTS = 50
_RETRY_SECONDS = 0.05
_LOCK_CONFLICTS = ("55P03", "40P01")  # lock_not_available, deadlock_detected


def lock_against_deletion(rows: QuerySet[Any]) -> set[int]:
    """Return the ids of the rows that still exist. Those cannot be deleted until the transaction ends."""
    ids = rows.order_by("pk").values_list("pk", flat=True)
    if connection.vendor != "postgresql":
        return set(ids)
    try:
        sql, parameters = ids.query.sql_with_params()
    except EmptyResultSet:
        return set()
    with connection.cursor() as cursor:
        cursor.execute(f"{sql} FOR KEY SHARE", parameters)  # the weakest row lock, which the ORM does not offer
        return {pk for (pk,) in cursor.fetchall()}


def lock_all(*querysets: QuerySet[Any]) -> None:
    """Lock these rows until the transaction ends, so that it can then write them in any order."""

    def lock() -> None:
        for rows in querysets:
            _lock(rows)

    if connection.vendor == "postgresql":
        _retry_on_conflict(lock)


def delete_locked(rows: QuerySet[Any], delete: Callable[[], T]) -> T:
    """Call `delete` once these rows are locked, so that it finds every row that depends on them."""
    if not _is_parent(rows.model):
        return delete()
    if connection.vendor != "postgresql":
        with transaction.atomic():  # Django would list the dependent rows before it takes the write lock
            return delete()

    def lock_and_delete() -> T:
        _lock_with_dependents(rows)
        return delete()

    return _retry_on_conflict(lock_and_delete)


def _lock(rows: QuerySet[Any]) -> list[int]:
    return list(rows.select_for_update(of=["self"]).order_by("pk").values_list("pk", flat=True))


def _lock_with_dependents(rows: QuerySet[Any]) -> None:
    ids = _lock(rows)
    for relation in rows.model._meta.related_objects if ids else ():
        child: type[Model] = relation.related_model
        if relation.on_delete is CASCADE and _is_parent(child):
            _lock_with_dependents(QuerySet(child).filter(**{f"{relation.field.name}__in": ids}))


def _is_parent(model: type[Model]) -> bool:
    return bool(model._meta.related_objects or model._meta.many_to_many)


def _retry_on_conflict(work: Callable[[], T]) -> T:
    """Run `work` in a savepoint. If it has to wait for a lock, release the locks that it took and start again."""
    for _ in range(_MAX_ATTEMPTS):
        try:
            with transaction.atomic(), connection.cursor() as cursor:
                cursor.execute(f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}'")
                result = work()
                cursor.execute("SET LOCAL lock_timeout = DEFAULT")
                return result
        except OperationalError as error:
            if getattr(error.__cause__, "sqlstate", None) not in _LOCK_CONFLICTS:
                raise
        time.sleep(_RETRY_SECONDS)
    with transaction.atomic():  # every attempt timed out, so wait for the locks without the short timeout
        return work()
