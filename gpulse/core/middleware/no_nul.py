"""Refuses a NUL in any address. PostgreSQL raises an error at one, even in a name that is only looked up."""

from django.http import HttpRequest, JsonResponse
from django.utils.deprecation import MiddlewareMixin


class NoNulMiddleware(MiddlewareMixin):
    def process_request(self, request: HttpRequest) -> JsonResponse | None:
        query = request.META.get("QUERY_STRING", "")
        if "\0" in request.path or "\0" in query or "%00" in query:
            return JsonResponse({"detail": "an address must not hold a NUL character"}, status=400)
        return None
