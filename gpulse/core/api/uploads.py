"""The OpenAPI description of a request body that is a file."""

from typing import Any

_FILE = {"type": "string", "format": "binary"}


def file_body(*text_fields: str) -> dict[str, Any]:
    """Return the `openapi_extra` of a route whose body is a file, or a form with `file` and these text fields."""
    form = {"type": "object", "properties": {"file": _FILE, **{name: {"type": "string"} for name in text_fields}}}
    content = {"application/octet-stream": {"schema": _FILE}, "multipart/form-data": {"schema": form}}
    return {"requestBody": {"content": content, "required": True}}
