"""Checks the command's flags, and turns a verdict into its output and exit status."""

import json
import sys
from dataclasses import dataclass
from datetime import UTC, timedelta

from pydantic import TypeAdapter, ValidationError

from gpulse.cli.text import hanging_indent
from gpulse.cli.verdict.sources import ChangeSource, LocalSource, RemoteSource
from gpulse.cli.verdict.waiting import LatestChange, OneChange, is_decided, latest_change, wait_for_verdict
from gpulse.common.durations import parse_duration
from gpulse.common.errors import InputError, describe_validation_error
from gpulse.common.names import Name
from gpulse.common.tables import format_table, printable
from gpulse.protocol.change_table import figure_rows
from gpulse.protocol.changes import ChangeDetail, MarkerIn, Verdict

_DEFAULT_TIMEOUT = "30m"
_DEFAULT_MAX_AGE = "10m"
_LABEL_WIDTH = 13


@dataclass(frozen=True)
class VerdictOptions:
    endpoint: str
    server: str | None = None
    mark: str | None = None
    change_id: int | None = None
    max_age: str | None = None
    timeout: str | None = None
    no_wait: bool = False
    fail_undecided: bool = False
    as_json: bool = False


def run(options: VerdictOptions) -> int:
    change = _judged_change(options)
    body = change.model_dump(mode="json", exclude={"chart"})
    print(json.dumps(body, indent=2) if options.as_json else format_verdict(change))
    if is_decided(change) and change.verdict != Verdict.UNDECIDED:
        return 1 if change.verdict == Verdict.WORSE else 0
    if not is_decided(change):
        if options.no_wait:  # the rollout may still be under way, so a replica that is not serving is no failure
            return 1 if options.fail_undecided else 0
        print(f"gpulse: timed out before a final verdict; --id {change.id} waits for it again", file=sys.stderr)
    if not change.is_serving:
        print("gpulse: the deploy fails, because it is not serving", file=sys.stderr)
        return 1
    return 1 if options.fail_undecided else 0


def _judged_change(options: VerdictOptions) -> ChangeDetail:
    marker = _check_options(options)
    timeout = _duration("--timeout", options.timeout, _DEFAULT_TIMEOUT)
    max_age = _duration("--max-age", options.max_age, _DEFAULT_MAX_AGE)
    name, change_id = options.endpoint, options.change_id
    source: ChangeSource = LocalSource(name) if options.server is None else RemoteSource(name, options.server)
    source.replica_states()  # which fails if the token or the endpoint is unknown
    if change_id is None:
        source.check_evaluation()
        if marker:
            change_id = source.add_marker(marker)
        elif not options.no_wait:
            return wait_for_verdict(LatestChange(source, max_age), timeout)
        elif latest := latest_change(source):
            change_id = latest.id
        else:
            raise InputError(f"no change of {name} is recorded")
    else:
        change = source.change(change_id)
        if change.endpoint != name:
            raise InputError(printable(f"change {change_id} is of {change.endpoint}, not of {name}"))
        if not is_decided(change):
            source.check_evaluation()
    return source.change(change_id) if options.no_wait else wait_for_verdict(OneChange(source, change_id), timeout)


def _check_options(options: VerdictOptions) -> MarkerIn | None:
    """Raise InputError for flags that cannot be used, and return the marker to add, if any."""
    if options.mark is not None and options.change_id is not None:
        raise InputError("give either --mark or --id")
    if options.no_wait and options.timeout is not None:
        raise InputError("give either --no-wait or --timeout")
    if options.max_age is not None and (options.mark is not None or options.change_id is not None or options.no_wait):
        raise InputError("--max-age limits the wait for the latest change, so it takes no --mark, --id or --no-wait")
    try:
        TypeAdapter(Name).validate_python(options.endpoint)
        return None if options.mark is None else MarkerIn(endpoint=options.endpoint, summary=options.mark)
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "string_too_short":
            raise InputError("--mark is empty") from None
        name = "--mark" if problem["loc"] else "the endpoint"
        raise InputError(f"{name} {describe_validation_error(problem).replace('String should', 'must')}") from None


def _duration(flag: str, text: str | None, default: str) -> timedelta:
    try:
        return parse_duration(default if text is None else text)
    except ValueError as error:
        raise InputError(f"{flag} {error}") from None


def format_verdict(change: ChangeDetail) -> str:
    state = change.verdict if is_decided(change) else f"{change.verdict} so far"
    when = f"{change.at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
    lines = [printable(f"{change.endpoint}: {state} (change {change.id}, {when})")]
    lines += _labelled("Why", [change.reason])
    lines += _labelled("Changed", [related.summary for related in change.deploy])
    lines += _labelled("Way back", change.way_back)
    if rows := figure_rows(change.figures):
        cells = ([cell or "-" for cell in (*row[:5], row.verdict)] for row in rows)
        lines += ["", format_table(["FIGURE", "BEFORE", "AFTER", "CHANGE", "INTERVAL", "VERDICT"], cells)]
    if notes := [line for row in rows if row.reason for line in _labelled(row.title, [row.reason])]:
        lines += ["", *notes]
    return "\n".join(lines)


def _labelled(label: str, texts: list[str]) -> list[str]:
    return [hanging_indent("" if index else label, printable(text), _LABEL_WIDTH) for index, text in enumerate(texts)]
