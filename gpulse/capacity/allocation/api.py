"""API routes for GPU allocation, under /supply."""

from datetime import timedelta
from typing import Annotated

from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from ninja import Query, Router
from pydantic import AfterValidator, BaseModel, Field

from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity.allocation.classify import IDLE_AFTER
from gpulse.capacity.allocation.summary import TYPE, AllocationSummary, FleetAllocation, GpuAllocationOut
from gpulse.capacity.allocation.types import ClassifiedGpu, GpuUse
from gpulse.common.durations import Duration
from gpulse.common.names import TextLine
from gpulse.core.api.csv_response import Cell, csv_response
from gpulse.core.api.pagination import Page, Pagination

router = Router(tags=["capacity"])


def _check_idle_after(value: timedelta) -> timedelta:
    if not timedelta(seconds=5) <= value <= timedelta(days=1):
        raise ValueError("must be from 5s to 1d")
    return value


IdleAfter = Annotated[Duration, AfterValidator(_check_idle_after)]


class AllocationQuery(BaseModel):
    by: TextLine = Field(TYPE, description="`type`, `node`, `endpoint`, or a label's name.")
    idle_after: IdleAfter = IDLE_AFTER


class AllocationFilter(AllocationQuery):
    use: GpuUse | None = None
    group: TextLine | None = Field(None, description="Only the GPUs with this value of `by`.")

    def among(self, allocation: FleetAllocation) -> list[ClassifiedGpu]:
        gpus = [gpu for gpu in allocation.gpus if self.use in (None, gpu.use)]
        return gpus if self.group is None else [gpu for gpu in gpus if allocation.group_of(gpu, self.by) == self.group]


def current_allocation(query: AllocationQuery) -> FleetAllocation:
    return FleetAllocation(load_snapshot(timezone.now()), query.idle_after)


@router.get("/supply", response=AllocationSummary)
def get_supply(request: HttpRequest, query: Query[AllocationQuery]) -> AllocationSummary:
    return current_allocation(query).summary(query.by)


@router.get("/supply.csv")
def get_supply_csv(request: HttpRequest, query: Query[AllocationQuery]) -> HttpResponse:
    uses = [use.replace("-", "_") for use in GpuUse]
    header = [query.by, "gpus", *uses, "memory_bytes", *(f"{use}_memory_bytes" for use in uses)]
    rows: list[list[Cell]] = [
        [group.name, group.gpus, *group.gpus_by_use.values(), group.memory_bytes, *group.memory_bytes_by_use.values()]
        for group in get_supply(request, query).groups
    ]
    return csv_response("supply", header, rows)


@router.get("/supply/gpus", response=Page[GpuAllocationOut])
def list_supply_gpus(
    request: HttpRequest, window: Query[Pagination], filters: Query[AllocationFilter]
) -> Page[GpuAllocationOut]:
    allocation = current_allocation(filters)
    return window.of(filters.among(allocation), allocation.describe)


@router.get("/supply/gpus.csv")
def list_supply_gpus_csv(request: HttpRequest, filters: Query[AllocationFilter]) -> HttpResponse:
    plain = ("uuid", "node", "label", "type", "use", "reason", "memory_total_bytes", "memory_used_bytes")
    allocation = current_allocation(filters)
    rows = (
        (
            *(getattr(gpu, name) for name in plain),
            "; ".join(holder.name for holder in gpu.holders),
            "; ".join(gpu.allocated_to),
            "; ".join(f"{name}={value}" for name, value in gpu.labels.items()),
        )
        for gpu in map(allocation.describe, filters.among(allocation))
    )
    return csv_response("gpus", (*plain, "holders", "allocated_to", "labels"), rows)
