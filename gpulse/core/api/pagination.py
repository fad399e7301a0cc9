"""Pagination of the API's lists by `limit` and `offset`."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from django.db.models import Model, QuerySet
from pydantic import BaseModel, Field

T = TypeVar("T")
Row = TypeVar("Row")
M = TypeVar("M", bound=Model)


class Page(BaseModel, Generic[T]):
    items: list[T]
    count: int


class Pagination(BaseModel):
    limit: int = Field(100, ge=1, le=10_000)
    offset: int = Field(0, ge=0, le=2**31)

    def paginate_rows(self, rows: QuerySet[M], describe: Callable[[M], T]) -> Page[T]:
        """Return one page of a queryset, converting each row with `describe`."""
        return Page(items=[describe(row) for row in rows[self.offset : self.offset + self.limit]], count=rows.count())

    def of(self, items: Sequence[Row], describe: Callable[[Row], T]) -> Page[T]:
        """Return one page of a sequence, converting each item with `describe`."""
        return Page(items=[describe(item) for item in items[self.offset : self.offset + self.limit]], count=len(items))
