"""Adds to the OpenAPI document what django-ninja cannot see: bearer authentication, and the shape of an error."""

from typing import Any

from ninja import NinjaAPI
from ninja.openapi.schema import OpenAPISchema

_DESCRIPTION = (
    'Lists take `limit` and `offset`, and return `{"items": [...], "count": N}`. What is unknown is `null`.'
    " A parameter or field that a route does not know is refused."
    " A viewer's token reads, an operator's also changes endpoints and handles incidents, and an admin's does the rest."
)
_BEARER = {"type": "http", "scheme": "bearer", "description": "From `gpulse token create NAME --role ROLE`."}
_ERROR = {
    "description": "Refused: 401 with no valid token, 403 with too low a role, 404 for a name that is not known,"
    " 409 for one in use, 400, 413 or 422 for bad input, and 429 with Retry-After for too many.",
    "content": {
        "application/json": {
            "schema": {"type": "object", "properties": {"detail": {"type": "string"}}, "required": ["detail"]}
        }
    },
}


class DocumentedApi(NinjaAPI):
    def get_openapi_schema(self, **options: Any) -> OpenAPISchema:
        schema = super().get_openapi_schema(**options)
        schema["info"]["description"] = _DESCRIPTION
        schema["security"] = [{"bearer": []}]
        schema["components"] |= {"securitySchemes": {"bearer": _BEARER}, "responses": {"Refused": _ERROR}}
        for path, operations in schema["paths"].items():
            for operation in operations.values():
                operation["responses"]["4XX"] = {"$ref": "#/components/responses/Refused"}
                if path.endswith(".csv"):
                    operation["responses"][200]["content"] = {"text/csv": {"schema": {"type": "string"}}}
        return schema
