"""Refuses the parts of an API request that its route would otherwise ignore.

Unknown fields in a JSON body are refused by the body's own model, which forbids extra fields.
"""

import re
from collections.abc import Callable, Collection, Iterable
from functools import cache, wraps
from typing import Any

from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, HttpResponseBase, JsonResponse
from ninja.operation import Operation

View = Callable[..., HttpResponseBase]
_MULTIPART = "multipart/form-data"
_MAX_NAME_CHARACTERS = 60
_NAME_AND_VALUE = re.compile(rb"[:=]")  # what joins a name to its value in JSON, YAML or a form


def refuse_ignored_input(run: View) -> View:
    """Wrap an API operation so that it responds 422 to a parameter or body that it does not declare.

    Register it with django-ninja in the mode "view", in which `run` is a bound method of the operation.
    """
    operation: Operation = run.__self__  # type: ignore[attr-defined]

    @wraps(run)
    def checked(request: HttpRequest, **path_parameters: Any) -> HttpResponseBase:
        problem = _query_problem(request, *_query_parameters(operation)) or _body_problem(request, operation)
        return _unprocessable(problem) if problem else run(request, **path_parameters)

    return checked


def without_parameters(view: View) -> View:
    """Wrap a plain Django view so that it responds 422 to any query parameter, as the API routes do."""

    @wraps(view)
    def checked(request: HttpRequest, **path_parameters: Any) -> HttpResponseBase:
        problem = _query_problem(request, (), ())
        return _unprocessable(problem) if problem else view(request, **path_parameters)

    return checked


def _unprocessable(problem: str) -> JsonResponse:
    return JsonResponse({"detail": problem}, status=422)


@cache
def _query_parameters(operation: Operation) -> tuple[list[str], list[str]]:
    """Return the names of the operation's query parameters, and the names of those that may be repeated."""
    names: list[str] = []
    repeatable: list[str] = []
    for model in operation.models:
        if model.__ninja_param_source__ == "query":
            names += model.__ninja_flatten_map__
            repeatable += getattr(model, "__ninja_collection_fields__", [])
    return sorted(names), repeatable


def _query_problem(request: HttpRequest, known: Collection[str], repeatable: Collection[str]) -> str | None:
    for name, values in request.GET.lists():
        if name in known and len(values) > 1 and name not in repeatable:
            return f"the parameter {name} is given {len(values)} times, and takes one value"
    return _unknown("parameter", request.GET, known)


def _body_problem(request: HttpRequest, operation: Operation) -> str | None:
    if any(model.__ninja_param_source__ == "body" for model in operation.models):
        return None
    content = (operation.openapi_extra or {}).get("requestBody", {}).get("content", {})
    if _MULTIPART in content and request.content_type == _MULTIPART:
        return _unknown("form field", [*request.POST, *request.FILES], content[_MULTIPART]["schema"]["properties"])
    return "this route takes no body" if not content and _has_fields(request) else None


def _has_fields(request: HttpRequest) -> bool:
    """Return whether the body holds any field. The empty form, `{}` or `null` that many clients send holds none."""
    try:
        if request.content_type == _MULTIPART:
            return bool(request.POST or request.FILES)
        return _NAME_AND_VALUE.search(request.body) is not None
    except RequestDataTooBig:
        return True


def _unknown(kind: str, given: Iterable[str], known: Collection[str]) -> str | None:
    if (name := next((name for name in given if name not in known), None)) is None:
        return None
    return f"{name[:_MAX_NAME_CHARACTERS]!r} is not a {kind} of this route, which takes {', '.join(known) or 'none'}"
