"""The API's documentation page: Swagger UI, from django-ninja's copy.

django-ninja's own page is not used, because it has an inline script and calls an online validator.
"""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render


def page(request: HttpRequest) -> HttpResponse:
    return render(request, "api_docs.html", {"title": "API"})
