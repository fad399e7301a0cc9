"""Reads and adds one endpoint's changes, in the local database or through a server's API."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar
from urllib.parse import quote, urlencode

from pydantic import BaseModel, ValidationError

from gpulse.cli.remote import UnavailableError, api_error, call_api, check_evaluation
from gpulse.clients.http import Response
from gpulse.common.errors import InputError
from gpulse.protocol.changes import ChangeDetail, ChangeOut, MarkerIn

Body = TypeVar("Body", bound=BaseModel)
_RECENT_CHANGES = 100


class ChangeSource(Protocol):
    """Each method raises UnavailableError in an outage, and InputError for what waiting would not cure."""

    def replica_states(self) -> dict[str, str]:
        """Return each replica's state by its name."""

    def check_evaluation(self) -> None:
        """Raise UnavailableError unless gpulse is evaluating the fleet."""

    def recent_changes(self) -> list[ChangeOut]:
        """Return the newest first."""

    def change(self, change_id: int) -> ChangeDetail: ...

    def add_marker(self, marker: MarkerIn) -> int:
        """Return the new change's id."""


class LocalSource:
    def __init__(self, endpoint: str) -> None:
        from gpulse.server.startup import open_database

        open_database(needs_secrets=False)
        self._endpoint = endpoint

    def replica_states(self) -> dict[str, str]:
        from endpoints.models import Endpoint

        with _database():
            if (row := Endpoint.objects.filter(name=self._endpoint).only("pk").first()) is None:
                raise self._no_such_endpoint()
            return dict(row.replicas.filter(retired_at=None, is_gateway=False).values_list("key", "state"))

    def check_evaluation(self) -> None:
        from django.utils import timezone

        from gpulse.core import heartbeats

        with _database():
            evaluated_at = heartbeats.last_beat(heartbeats.EVALUATION)
        if not heartbeats.is_recent(evaluated_at, timezone.now()):
            raise UnavailableError("no gpulse server is evaluating the local database; start one, or give --server URL")

    def recent_changes(self) -> list[ChangeOut]:
        from endpoints.api.changes import ChangeFilter, describe_change

        with _database():
            return [describe_change(row) for row in ChangeFilter(endpoint=self._endpoint).changes()[:_RECENT_CHANGES]]

    def change(self, change_id: int) -> ChangeDetail:
        from endpoints.api.changes import change_detail

        with _database():
            if (detail := change_detail(change_id)) is None:
                raise InputError(f"there is no change {change_id}")
        return detail

    def add_marker(self, marker: MarkerIn) -> int:
        from django.utils import timezone

        from endpoints.api.changes import add_marker
        from gpulse.core.audit import log

        with _database(), log.command("verdict --mark", f"{marker.endpoint}: {marker.summary}"):
            if (change := add_marker(marker, timezone.now())) is None:
                raise self._no_such_endpoint()
        return change.pk

    def _no_such_endpoint(self) -> InputError:
        return InputError(f"there is no endpoint {self._endpoint} in the local database")


@contextmanager
def _database() -> Iterator[None]:
    from django.db import Error, connection

    from gpulse.core.db.outages import classify_outage

    try:
        yield
    except Error as error:
        if (outage := classify_outage(error)) is None:
            raise
        connection.close()  # the next query reconnects
        raise UnavailableError(outage) from None


class _Replica(BaseModel):
    name: str
    state: str


class _Endpoint(BaseModel):
    replicas: list[_Replica]


class _Changes(BaseModel):
    items: list[ChangeOut]


class RemoteSource:
    def __init__(self, endpoint: str, server: str) -> None:
        self._endpoint, self._server = endpoint, server

    def replica_states(self) -> dict[str, str]:
        response = self._get(f"endpoints/{quote(self._endpoint, safe='')}")
        if response.status == 404 and "detail" in response.json_object():
            raise InputError(f"there is no endpoint {self._endpoint}")
        return {replica.name: replica.state for replica in _parse(_Endpoint, response).replicas}

    def check_evaluation(self) -> None:
        check_evaluation(self._server)

    def recent_changes(self) -> list[ChangeOut]:
        query = urlencode({"endpoint": self._endpoint, "limit": _RECENT_CHANGES})
        return _parse(_Changes, self._get(f"changes?{query}")).items

    def change(self, change_id: int) -> ChangeDetail:
        return _parse(ChangeDetail, self._get(f"changes/{change_id}"))

    def add_marker(self, marker: MarkerIn) -> int:
        return _parse(ChangeOut, call_api(self._server, "POST", "changes", dict(marker), needs="an operator's")).id

    def _get(self, route: str) -> Response:
        return call_api(self._server, "GET", route, needs="a viewer's")


def _parse(model: type[Body], response: Response) -> Body:
    try:
        return model.model_validate_json(response.body)
    except ValidationError:
        raise api_error(response) from None
