"""Rejects a URL that contains a NUL character. PostgreSQL raises an error at one, even in a lookup."""

from django.http import HttpRequest, JsonResponse
from django.utils.deprecation import MiddlewareMixin


class NoNulMiddleware(MiddlewareMixin):
    def process_request(self, request: HttpRequest) -> JsonResponse | None:
        query = request.META.get("QUERY_STRING", "")
        if "\0" in request.path or "\0" in query or "%00" in query:
            return JsonResponse({"detail": "a URL must not contain a NUL character"}, status=400)
        return None
