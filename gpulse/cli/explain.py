"""`gpulse explain`: prints why an endpoint was slow, from the local database or from a server's API."""

import json
from collections.abc import Mapping
from urllib.parse import urlencode

from pydantic import ValidationError

from gpulse.cli.remote import api_error, call_api
from gpulse.cli.text import hanging_indent
from gpulse.clients.http import one_line
from gpulse.common.durations import describe_ms
from gpulse.common.errors import InputError, describe_validation_error
from gpulse.common.tables import format_table
from gpulse.protocol.explanation import Explanation

_MAX_TEXT = 2000


def run(endpoint: str, span: Mapping[str, str | None], server: str | None, *, as_json: bool) -> None:
    query = {"endpoint": endpoint} | {name: value for name, value in span.items() if value is not None}
    explanation = _local(query) if server is None else _remote(query, server)
    print(json.dumps(explanation.model_dump(mode="json"), indent=2) if as_json else format_explanation(explanation))


def format_explanation(explanation: Explanation) -> str:
    lines = [one_line(explanation.summary, _MAX_TEXT)]
    for name, start, end in (
        ("Span", explanation.start, explanation.end),
        ("Before", explanation.baseline_start, explanation.baseline_end),
    ):
        lines += (
            [hanging_indent(name, f"{start:%Y-%m-%d %H:%M:%S} to {end:%Y-%m-%d %H:%M:%S} UTC")] if start and end else []
        )
    if explanation.phases:
        rows = (
            [part.phase, "-" if part.before_ms is None else describe_ms(part.before_ms), describe_ms(part.during_ms)]
            for part in explanation.phases
        )
        lines += ["", format_table(["PHASE", "MEAN BEFORE", "MEAN IN SPAN"], rows)]
    for cause in explanation.causes:
        texts = [("What", cause.summary), ("Fix", cause.fix)]
        texts += [("" if index else "Evidence", line) for index, line in enumerate(cause.evidence)]
        lines += ["", f"{cause.cause} ({cause.share_percent:.0f}%)"]
        lines += [hanging_indent(label, one_line(text, _MAX_TEXT)) for label, text in texts]
    return "\n".join(lines)


def _local(query: dict[str, str]) -> Explanation:
    from gpulse.server.startup import open_database

    open_database(needs_secrets=False)
    from django.utils import timezone

    from endpoints.api.explain import ExplainQuery, explanation_for

    try:
        parsed = ExplainQuery.model_validate(query)
    except ValidationError as error:
        problem = error.errors()[0]
        name = "the endpoint" if problem["loc"][0] == "endpoint" else f"--{problem['loc'][0]}"
        raise InputError(f"{name} {describe_validation_error(problem)}") from None
    if (explanation := explanation_for(parsed, timezone.now())) is None:
        raise InputError(f"there is no endpoint {parsed.endpoint}")
    return explanation


def _remote(query: dict[str, str], server: str) -> Explanation:
    response = call_api(server, "GET", f"explain?{urlencode(query)}", needs="a viewer's")
    try:
        return Explanation.model_validate_json(response.body)
    except ValidationError:
        raise api_error(response) from None
