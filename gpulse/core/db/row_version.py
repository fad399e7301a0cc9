"""Rows that get a new random stamp at every write, by which a copy in memory is known to be current."""

import os
import random
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

from django.db import models
from django.db.models.base import ModelState

from gpulse.core.audit import changes
from gpulse.core.db.row_locks import delete_locked

M = TypeVar("M", bound="VersionedModel")
_RANDOM = random.Random()  # our own, which nobody can seed
os.register_at_fork(after_in_child=_RANDOM.seed)


def new_row_version() -> int:
    """Random, since neither a clock nor a counter survives a rollback or a restore. Millions add up within 64 bits."""
    return _RANDOM.getrandbits(40)


class VersionedQuerySet(models.QuerySet[M]):
    def update(self, **values: Any) -> int:
        if self.model.is_news(values):
            changes.watch_all(self)
            values["row_version"] = new_row_version()
        return super().update(**values)

    def delete(self) -> tuple[int, dict[str, int]]:
        return delete_locked(self, super().delete)

    delete.queryset_only = True  # type: ignore[attr-defined]  # as Django's own is: a manager has no `delete`


class VersionedModel(models.Model):
    """Whoever writes one in plain SQL must stamp it too, as `gpulse.core.db.bulk` does."""

    # Fields that change often, and that nobody may read from a mirror.
    unversioned_fields: ClassVar[frozenset[str]] = frozenset()

    row_version = models.BigIntegerField(default=new_row_version, db_column="stamp")

    objects = VersionedQuerySet.as_manager()

    class Meta:
        abstract = True

    @classmethod
    def is_news(cls, fields: Iterable[str]) -> bool:
        return not cls.unversioned_fields.issuperset(fields)

    def copy(self) -> Self:
        """With what has been parsed of it, and without its related rows. Several times as quick as `copy.copy`."""
        twin, state = object.__new__(type(self)), ModelState()
        state.adding, state.db = False, self._state.db
        vars(twin).update(vars(self), _state=state)
        twin.release_references()
        return twin

    def release_references(self) -> None:
        """Drop what points back at this row, so that it is freed at once and not by the garbage collector."""

    def save(self, **options: Any) -> None:
        fields = options.get("update_fields")
        if fields is None or self.is_news(fields):
            self.row_version = new_row_version()
            options["update_fields"] = fields and [*fields, "row_version"]
        super().save(**options)

    def delete(self, *args: Any, **options: Any) -> tuple[int, dict[str, int]]:
        row: models.QuerySet[Self] = models.QuerySet(type(self)).filter(pk=self.pk)
        return delete_locked(row, partial(super().delete, *args, **options))
