"""Rewrites Django's own error responses under /api/ into the API's format: {"detail": "one line"}."""

from django.http import HttpRequest, HttpResponseBase, JsonResponse
from django.utils.deprecation import MiddlewareMixin

_DETAILS = {
    403: "a request with a browser's sign-in needs its CSRF token; a program should send an API token",
    404: "there is no such route; /api/v1/docs lists them",
    405: "this route does not take that method; /api/v1/docs lists those that it does",
}


class ApiErrorMiddleware(MiddlewareMixin):
    def process_response(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        detail = _DETAILS.get(response.status_code)
        if detail is None or not request.path.startswith("/api/") or "json" in response.get("Content-Type", ""):
            return response
        allow = {"Allow": response["Allow"]} if "Allow" in response else {}
        return JsonResponse({"detail": detail}, status=response.status_code, headers=allow)
