"""What a page's address asks for. A mistake in it is named and left out, and the rest still holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Generic, Literal, TypeVar, get_args
from urllib.parse import urlencode

from django.http import QueryDict
from pydantic import BaseModel, ValidationError

from gpulse.common.errors import describe_validation_error
from gpulse.core.api.label_filter import LabelFilter, parse_labels

RangeName = Literal["15m", "1h", "6h", "24h", "7d", "30d"]
Colour = Literal["health", "memory", "utilization", "temperature"]
HealthFilter = Literal["attention", "critical", "warning", "unknown", "ok"]
RANGES: tuple[str, ...] = get_args(RangeName)
_UNITS = {"m": "minutes", "h": "hours", "d": "days"}

M = TypeVar("M", bound=BaseModel)


class LabelParams(BaseModel):
    label: LabelFilter = ""

    @property
    def labels(self) -> dict[str, str]:
        return parse_labels(self.label)


class FleetParams(LabelParams):
    state: HealthFilter | None = None


@dataclass(frozen=True)
class ParsedParams(Generic[M]):
    wanted: M
    mistakes: list[str]

    @property
    def query(self) -> QueryDict:
        """What links on the page carry on."""
        return QueryDict(urlencode(self.wanted.model_dump(exclude_defaults=True)))

    @property
    def context(self) -> dict[str, object]:
        query = self.query
        asked = (type(self.wanted), query.urlencode())  # the key of pieces that depend on nothing else
        return {"wanted": self.wanted, "query": query, "asked": asked, "mistakes": self.mistakes}


def parse_params(model: type[M], query: Mapping[str, str]) -> ParsedParams[M]:
    given = {name: value for name, value in query.items() if value}
    try:
        return ParsedParams(model.model_validate(given), [])
    except ValidationError as error:
        wrong = {str(problem["loc"][0]): describe_validation_error(problem) for problem in error.errors()}
    rest = model.model_validate({name: value for name, value in given.items() if name not in wrong})
    return ParsedParams(rest, [f"{name} {why}" for name, why in wrong.items()])


def range_length(range_name: str) -> timedelta:
    return timedelta(**{_UNITS[range_name[-1]]: int(range_name[:-1])})
