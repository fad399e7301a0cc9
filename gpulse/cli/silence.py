"""`gpulse silence`, on the local database or on a server's API."""

import getpass
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from gpulse.cli.remote import api_error, call_api
from gpulse.common.durations import parse_duration
from gpulse.common.errors import InputError, describe_validation_error


def run(
    duration: str | None,
    names: Mapping[str, str | None],
    labels: Sequence[str],
    comment: str | None,
    *,
    everything: bool,
    end: int | None,
    server: str | None,
) -> None:
    given = {name: value for name, value in names.items() if value is not None}
    if end is not None:
        if given or labels or everything or duration is not None or comment is not None:
            raise InputError("--end takes only a silence's id, and --server")
        if server is None:
            _end_here(end)
        else:
            _end_there(end, server)
        return
    body = _describe(duration, given, labels, everything) | {"comment": comment or ""}
    number, warnings = _add_here(body) if server is None else _add_there(body, server)
    for warning in warnings:
        print(f"gpulse: warning: {warning}", file=sys.stderr)
    print(number)


def _describe(duration: str | None, names: dict[str, str], labels: Sequence[str], everything: bool) -> dict[str, Any]:
    if duration is None:
        raise InputError("give --for DURATION, such as --for 30m, or --end ID")
    try:
        parse_duration(duration)
    except ValueError as error:
        raise InputError(f"--for {error}") from None
    for name, value in names.items():
        if not value.strip():
            raise InputError(f"--{name} is empty")
    pairs = {name.strip(): value.strip() for name, _, value in (label.partition("=") for label in labels)}
    if not all(pairs) or not all(pairs.values()) or len(pairs) < len(labels):
        raise InputError("--label must be NAME=VALUE, once for each name")
    if everything == bool(names or pairs):
        raise InputError("give --endpoint, --node, --rule or --label, or else --all to silence everything")
    return {"duration": duration, **names, "labels": pairs, "all": everything}


def _add_here(body: dict[str, Any]) -> tuple[int, list[str]]:
    from gpulse.server.startup import open_database

    open_database(needs_secrets=False)
    from django.utils import timezone

    from gpulse.alerts.silences import SilenceSpec, add_silence, warnings_for
    from gpulse.core.audit import log

    try:
        spec = SilenceSpec.model_validate(body)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        flag = {"duration": "for", "labels": "label"}.get(name, name)
        raise InputError(f"--{flag} {describe_validation_error(problem)}") from None
    with log.command("silence", spec.describe()) as entry:
        silence = add_silence(spec, _actor(), timezone.now())
        entry.detail = f"{silence.pk}: {spec.describe()}"
    return silence.pk, warnings_for(spec)


def _end_here(number: int) -> None:
    from gpulse.server.startup import open_database

    open_database(needs_secrets=False)
    from django.utils import timezone

    from gpulse.alerts.models import Silence
    from gpulse.alerts.silences import end_silence
    from gpulse.core.audit import log

    if (silence := Silence.objects.filter(pk=number).first()) is None:
        raise InputError(f"there is no silence {number}")
    with log.command("silence --end", str(number)):
        end_silence(silence, _actor(), timezone.now())


def _actor() -> str:
    try:
        return f"{getpass.getuser()[:128]} at the command line"
    except (KeyError, OSError):  # a container's user may have no name
        return "the command line"


def _add_there(body: dict[str, Any], server: str) -> tuple[int, list[str]]:
    answer = call_api(server, "POST", "silences", body, needs="an operator's")
    made = answer.json_object()
    if answer.status != 201 or "id" not in made:
        raise api_error(answer)
    return made["id"], made.get("warnings", [])


def _end_there(number: int, server: str) -> None:
    answer = call_api(server, "DELETE", f"silences/{number}", needs="an operator's")
    if answer.status == 404 and "detail" in answer.json_object():
        raise InputError(f"there is no silence {number}")
    if answer.status != 204:
        raise api_error(answer)
