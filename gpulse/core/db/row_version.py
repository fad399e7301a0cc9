"""Models whose rows get a new random version at every write, so that a cache can tell whether its copy is current."""

import os
import random
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

from django.db import models
from django.db.models.base import ModelState

from gpulse.core.audit import changes
from gpulse.core.db.row_locks import delete_locked

M = TypeVar("M", bound="VersionedModel")
_RANDOM = random.Random()  # private, so that `random.seed` cannot make versions repeat
os.register_at_fork(after_in_child=_RANDOM.seed)


def new_row_version() -> int:
    """Return a random version.

    A clock or a counter could repeat after a rollback or a restore. With 40 bits each, the sum of millions of versions
    fits in 64 bits.
    """
    return _RANDOM.getrandbits(40)


def stored_state(db: str | None, **related: models.Model) -> ModelState:
    """Return the `_state` of a row that is in the database, with the rows that its foreign keys refer to."""
    state = ModelState()
    state.adding, state.db, state.fields_cache = False, db, related
    return state


class VersionedQuerySet(models.QuerySet[M]):
    def update(self, **values: Any) -> int:
        if self.model.changes_version(values):
            changes.watch_all(self)
            values["row_version"] = new_row_version()
        return super().update(**values)

    def delete(self) -> tuple[int, dict[str, int]]:
        return delete_locked(self, super().delete)

    delete.queryset_only = True  # type: ignore[attr-defined]  # like Django's own, it is not on the manager


class VersionedModel(models.Model):
    """A model that RowCache can cache.

    Raw SQL that writes a row must set `row_version`, as `gpulse.core.db.bulk` does.
    """

    # Fields that change often, and whose writes keep the version. Never read them from a RowCache.
    unversioned_fields: ClassVar[frozenset[str]] = frozenset()

    row_version = models.BigIntegerField(default=new_row_version, db_column="stamp")

    objects = VersionedQuerySet.as_manager()

    class Meta:
        abstract = True

    @classmethod
    def changes_version(cls, fields: Iterable[str]) -> bool:
        """Return whether a write to these fields gives the row a new version."""
        return not cls.unversioned_fields.issuperset(fields)

    @classmethod
    def from_db(cls, db: str | None, field_names: Collection[str], values: Collection[Any], **_: Any) -> Self:
        """Build a loaded row without `Model.__init__`, which takes most of the time of loading it."""
        row = object.__new__(cls)
        row.__dict__ = dict(zip(field_names, values, strict=False), _state=stored_state(db))
        return row

    def copy(self, state: ModelState | None = None) -> Self:
        """Return a copy with the cached properties, but only the related rows of `state`.

        This is several times as fast as `copy.copy`.
        """
        duplicate = object.__new__(type(self))
        duplicate.__dict__ = dict(self.__dict__, _state=state or stored_state(self._state.db))
        duplicate.release_references()
        return duplicate

    def release_references(self) -> None:
        """Drop cached values that refer back to this row, so that it is freed without the garbage collector."""

    def save(self, **options: Any) -> None:
        fields = options.get("update_fields")
        if fields is None or self.changes_version(fields):
            self.row_version = new_row_version()
            options["update_fields"] = fields and [*fields, "row_version"]
        super().save(**options)

    def delete(self, *args: Any, **options: Any) -> tuple[int, dict[str, int]]:
        row: models.QuerySet[Self] = models.QuerySet(type(self)).filter(pk=self.pk)
        return delete_locked(row, partial(super().delete, *args, **options))
