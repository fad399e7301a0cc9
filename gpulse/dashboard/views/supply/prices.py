"""The form that sets prices."""

from collections import Counter
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from fleet.cached_rows import all_gpus
from gpulse.capacity.cost.prices import GpuPrice, Prices
from gpulse.core.middleware.auth_middleware import role_required
from gpulse.core.models import Role
from gpulse.dashboard.forms.base import SpecForm, text_field
from gpulse.dashboard.submissions.versions import FormVersion, one_save_at_a_time

_MAX_RATES = 200


class PriceSettingsForm(SpecForm):
    currency = text_field("Currency", "Its code of three letters.", "USD")
    owner_labels = text_field("Owner labels", "The first that an endpoint has names its owner.", "owner, team")


class RateForm(SpecForm):
    gpu = text_field("Card", placeholder="any")
    labels = text_field("Labels", placeholder="any")
    per_hour = text_field("Price per GPU-hour", placeholder="no price")

    @property
    def place(self) -> str:
        return f" of row {int(str(self.prefix).removeprefix('form-')) + 1}"

    def rate(self) -> GpuPrice | None:
        """A row with no price is left out."""
        if not (self.is_valid() and self.cleaned_data.get("per_hour")):
            return None
        pairs = [part.partition("=") for part in self.cleaned_data["labels"].split(",") if part.strip()]
        if not all(name.strip() and value.strip() for name, _, value in pairs):
            self.add_error("labels", "Labels must be written as name=value, with commas between them.")
            return None
        given = {**self.cleaned_data, "labels": {name.strip(): value.strip() for name, _, value in pairs}}
        return self.validated(GpuPrice, {name: value for name, value in given.items() if value})


_RateForms = forms.formset_factory(RateForm, extra=2, max_num=_MAX_RATES, absolute_max=_MAX_RATES)


def _rows(prices: Prices) -> list[dict[str, Any]]:
    """Those that are stored, then one to fill in for each type of card that has no price."""
    stored = [
        {**dict(rate), "labels": ", ".join(f"{name}={value}" for name, value in rate.labels.items())}
        for rate in prices.rates
    ]
    unpriced = Counter(gpu.name for gpu in all_gpus() if prices.per_hour(gpu.name, gpu.node.labels) is None)
    return [*stored, *({"gpu": name.removeprefix("NVIDIA ")} for name, _ in unpriced.most_common() if name)]


@role_required(Role.ADMIN)
@one_save_at_a_time
def page(request: HttpRequest) -> HttpResponse:
    stored, data = Prices.load(), request.POST if request.method == "POST" else None
    initial = {"currency": stored.currency, "owner_labels": ", ".join(stored.owner_labels)}
    general = PriceSettingsForm(data, initial=initial, label_suffix="")
    rows = _RateForms(data, initial=None if data else _rows(stored))
    version = FormVersion(stored.model_dump(mode="json"), data)
    if version.is_stale:
        stored_forms = [PriceSettingsForm(initial=initial), *_RateForms(initial=_rows(stored))]
        general.add_error(None, version.conflict("the prices", stored_forms))
    if general.is_valid() and rows.is_valid():
        given = {name: value for name, value in general.cleaned_data.items() if value}
        prices = general.validated(Prices, {**given, "rates": [rate for row in rows if (rate := row.rate())]})
        if prices and not any(row.errors for row in rows):
            prices.store()
            messages.success(request, "Saved the prices.")
            return redirect("cost")
    context = {"title": "Prices", "general": general, "rows": rows, "version": version}
    return render(request, "supply/prices.html", context, status=200 if data is None else 400)
