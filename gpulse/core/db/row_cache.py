"""A process's copy of a table, so that a row is loaded and parsed once for each write, and not once for each reader."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic

from django.db import transaction
from django.db.models import Count, QuerySet, Sum

from gpulse.core.db.row_version import M

_ROWS_PER_QUERY = 10_000


class RowCache(Generic[M]):
    """A read asks the database for the stamps, so it is as fresh as a query. Threads share the rows: change none."""

    def __init__(self, model: type[M], order: Callable[[M], Any], *, is_steady: bool = False) -> None:
        """In a steady table the sum of the stamps usually shows that no row has changed."""
        self._model, self._order, self._is_steady = model, order, is_steady
        self._lock = threading.Lock()
        self._rows: Mapping[int, M] = {}
        self._total = 0
        self._offered: dict[int, M] = {}

    def read(self, wanted: QuerySet[M] | None = None) -> Mapping[int, M]:
        """In order, by id. It is the same mapping for as long as no row changes."""
        rows = (QuerySet(self._model) if wanted is None else wanted).order_by()
        with self._lock:
            if self._is_steady:
                found = rows.aggregate(count=Count("*"), total=Sum("row_version", default=0))
                if (found["count"], found["total"]) == (len(self._rows), self._total):
                    return self._rows
            stamps = dict(rows.values_list("pk", "row_version"))
            gone = [row for pk, row in self._rows.items() if stamps.get(pk) != row.row_version]
            if gone or len(stamps) != len(self._rows):
                self._rows = {row.pk: row for row in sorted(self.find(stamps.items()), key=self._order)}
                self._total = sum(row.row_version for row in self._rows.values())
                for row in gone:
                    row.release_references()
            for pk in list(self._offered):
                if pk not in stamps or self._offered[pk].row_version == stamps[pk]:
                    del self._offered[pk]
            return self._rows

    def locked(self, wanted: QuerySet[M]) -> list[M]:
        """Copies that the caller may change, held until its transaction ends."""
        # In one order, so that two processes with overlapping rows take turns instead of deadlocking.
        stamps = wanted.select_for_update().order_by("pk").values_list("pk", "row_version")
        return [row.copy() for row in self.find(stamps)]

    def offer(self, rows: Iterable[M]) -> None:
        """Rows that the caller has just written and will not change again, with whatever it has parsed of them."""
        offered = {row.pk: row for row in rows}
        transaction.on_commit(lambda: self._offered.update(offered))

    def find(self, stamps: Iterable[tuple[int, int]]) -> list[M]:
        """The shared rows with these ids and stamps, or newer."""
        found, missing = [], []
        for pk, stamp in stamps:
            if ((row := self._rows.get(pk)) and row.row_version == stamp) or (
                (row := self._offered.get(pk)) and row.row_version == stamp
            ):
                found.append(row)
            else:
                missing.append(pk)
        for start in range(0, len(missing), _ROWS_PER_QUERY):
            found += QuerySet(self._model).filter(pk__in=missing[start : start + _ROWS_PER_QUERY]).order_by()
        return found
