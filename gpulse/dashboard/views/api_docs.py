"""Swagger UI, from django-ninja's own copy. Its stock page has an inline script, and asks an online validator."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render


def page(request: HttpRequest) -> HttpResponse:
    return render(request, "api_docs.html", {"title": "API"})
