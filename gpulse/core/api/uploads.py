"""Describes, for the OpenAPI document, a route whose body is a file."""

from typing import Any

_FILE = {"type": "string", "format": "binary"}


def file_body(*text_fields: str) -> dict[str, Any]:
    """The route's `openapi_extra`. The body is the file itself, or a form with `file` and these fields."""
    form = {"type": "object", "properties": {"file": _FILE, **{name: {"type": "string"} for name in text_fields}}}
    content = {"application/octet-stream": {"schema": _FILE}, "multipart/form-data": {"schema": form}}
    return {"requestBody": {"content": content, "required": True}}
