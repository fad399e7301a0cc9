"""The API routes of silences and maintenance windows."""

from datetime import datetime
from typing import Literal, Self

from django.http import Http404, HttpRequest
from django.shortcuts import get_object_or_404
from django.utils import timezone
from ninja import Query, Router, Status
from pydantic import BaseModel

from gpulse.alerts import rule_settings
from gpulse.alerts.matchers import MaintenanceWindow
from gpulse.alerts.models import Silence
from gpulse.alerts.settings import AlertSettings
from gpulse.alerts.silences import SilenceSpec, add_silence, end_silence, silences_that_are, state_of, warnings_for
from gpulse.core.api.pagination import Page, Pagination
from gpulse.core.middleware.auth_middleware import require
from gpulse.core.models import Role

router = Router(tags=["silences"])


class _MatcherOut(BaseModel):
    rule: str | None
    endpoint: str | None
    node: str | None
    labels: dict[str, str]


class SilenceOut(_MatcherOut):
    id: int
    state: str
    starts_at: datetime
    ends_at: datetime
    created_by: str
    comment: str

    @classmethod
    def of(cls, silence: Silence, **more: object) -> Self:
        own = {name: getattr(silence, name) for name in ("id", "starts_at", "ends_at", "created_by", "comment")}
        return cls.model_validate(
            own | silence.matcher.model_dump() | more | {"state": state_of(silence, timezone.now())}
        )


class NewSilence(SilenceOut):
    warnings: list[str]


class WindowOut(_MatcherOut):
    name: str
    days: list[str]
    start: str
    duration: str
    timezone: str
    open_until: datetime | None

    @classmethod
    def of(cls, window: MaintenanceWindow, **more: object) -> Self:
        return cls.model_validate(
            window.model_dump(mode="json") | more | {"open_until": window.ends_at(timezone.now())}
        )


class NewWindow(WindowOut):
    warnings: list[str]


@router.get("/silences", response=Page[SilenceOut])
def list_silences(
    request: HttpRequest, window: Query[Pagination], state: Literal["active", "scheduled", "ended"] | None = None
) -> Page[SilenceOut]:
    return window.paginate_rows(silences_that_are(state, timezone.now()), SilenceOut.of)


@router.post("/silences", response={201: NewSilence})
def create_silence(request: HttpRequest, spec: SilenceSpec) -> Status[NewSilence]:
    silence = add_silence(spec, require(request, Role.OPERATOR).name, timezone.now())
    return Status(201, NewSilence.of(silence, warnings=warnings_for(spec)))


@router.delete("/silences/{int:id}", response={204: None})
def end(request: HttpRequest, id: int) -> Status[None]:
    actor = require(request, Role.OPERATOR).name
    end_silence(get_object_or_404(Silence, pk=id), actor, timezone.now())
    return Status(204, None)


@router.get("/maintenance-windows", response=Page[WindowOut])
def list_windows(request: HttpRequest, window: Query[Pagination]) -> Page[WindowOut]:
    return window.of(AlertSettings.load().maintenance, WindowOut.of)


@router.post("/maintenance-windows", response=NewWindow)
def set_window(request: HttpRequest, spec: MaintenanceWindow) -> NewWindow:
    """Add a maintenance window. If one has the same name, replace it and say so in `warnings`."""
    require(request, Role.ADMIN)
    warnings = warnings_for(spec)
    if rule_settings.window_named(spec.name) not in (None, spec):
        warnings.append(f"It replaced another window named {spec.name}.")
    rule_settings.save_window(spec)
    return NewWindow.of(spec, warnings=warnings)


@router.delete("/maintenance-windows/{path:name}", response={204: None})
def remove_window(request: HttpRequest, name: str) -> Status[None]:
    require(request, Role.ADMIN)
    if not rule_settings.remove_window(name):
        raise Http404
    return Status(204, None)
