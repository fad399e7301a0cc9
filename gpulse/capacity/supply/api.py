"""The routes of supply."""

from datetime import timedelta
from typing import Annotated

from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from ninja import Query, Router
from pydantic import AfterValidator, BaseModel, Field

from endpoints.snapshot import load_picture
from gpulse.capacity.supply.gpus import IDLE_AFTER
from gpulse.capacity.supply.summary import TYPE, GpuOut, Supply, list_gpus, summarise
from gpulse.capacity.supply.uses import Use
from gpulse.common.durations import Duration
from gpulse.common.names import Line
from gpulse.core.api.csv_response import Cell, csv_response
from gpulse.core.api.pagination import Page, Window

router = Router(tags=["capacity"])


def _within_reach(value: timedelta) -> timedelta:
    if not timedelta(seconds=5) <= value <= timedelta(days=1):
        raise ValueError("must be from 5s to 1d")
    return value


IdleAfter = Annotated[Duration, AfterValidator(_within_reach)]


class Question(BaseModel):
    by: Line = Field(TYPE, description="`type`, `node`, `endpoint`, or a label's name.")
    idle_after: IdleAfter = IDLE_AFTER


class Choice(Question):
    use: Use | None = None
    group: Line | None = Field(None, description="Only the cards with this value of `by`.")

    def among(self, gpus: list[GpuOut]) -> list[GpuOut]:
        return [gpu for gpu in gpus if self.use in (None, gpu.use) and self.group in (None, gpu.value_of(self.by))]


def gpus_now(question: Question) -> list[GpuOut]:
    return list_gpus(load_picture(timezone.now()), question.idle_after)


@router.get("/supply", response=Supply)
def get_supply(request: HttpRequest, question: Query[Question]) -> Supply:
    return summarise(gpus_now(question), question.by, question.idle_after)


@router.get("/supply.csv")
def get_supply_csv(request: HttpRequest, question: Query[Question]) -> HttpResponse:
    uses = [use.replace("-", "_") for use in Use]
    header = [question.by, "gpus", *uses, "memory_bytes", *(f"{use}_memory_bytes" for use in uses)]
    rows: list[list[Cell]] = [
        [one.name, one.gpus, *one.gpus_by_use.values(), one.memory_bytes, *one.memory_bytes_by_use.values()]
        for one in get_supply(request, question).groups
    ]
    return csv_response("supply", header, rows)


@router.get("/supply/gpus", response=Page[GpuOut])
def list_supply_gpus(request: HttpRequest, window: Query[Window], choice: Query[Choice]) -> Page[GpuOut]:
    return window.of(choice.among(gpus_now(choice)), lambda gpu: gpu)


@router.get("/supply/gpus.csv")
def list_supply_gpus_csv(request: HttpRequest, choice: Query[Choice]) -> HttpResponse:
    plain = ("uuid", "node", "label", "type", "use", "reason", "memory_total_bytes", "memory_used_bytes")
    rows = (
        (
            *(getattr(gpu, name) for name in plain),
            "; ".join(holder.name for holder in gpu.holders),
            "; ".join(gpu.allocated_to),
            "; ".join(f"{name}={value}" for name, value in gpu.labels.items()),
        )
        for gpu in choice.among(gpus_now(choice))
    )
    return csv_response("gpus", (*plain, "holders", "allocated_to", "labels"), rows)
