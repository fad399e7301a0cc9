"""The forms that start a benchmark run and upload a result."""

from typing import Any

from django import forms

from endpoints.models import Endpoint
from endpoints.snapshot import EndpointView
from gpulse.capacity.benchmarks.request import SINGLE_RUN_FIELDS, SWEEP_FIELDS, RunRequest, slo_limits
from gpulse.capacity.benchmarks.target import reachable_replicas
from gpulse.capacity.benchmarks.uploads import UploadSpec
from gpulse.dashboard.forms.base import SpecForm, text_field
from gpulse.dashboard.forms.name_select import NameSelect

_BACKENDS = [("", "the one that probes use"), ("openai-chat", "chat completions"), ("openai", "completions")]
_GROUPS = {
    "Prompts": ("input_len", "output_len"),
    "Load": ("num_prompts", "request_rate", "start_rate", "max_rate", "step_seconds", "max_concurrency"),
    "SLO": ("ttft_ms", "tpot_ms", "e2el_ms"),
}


class RunForm(SpecForm):
    replica = forms.ChoiceField(label="Send it to", required=False)
    label = text_field("Label", "A name to find the run by later.")
    input_len = text_field("Prompt tokens")
    output_len = text_field("Output tokens")
    num_prompts = text_field("Requests")
    request_rate = text_field("Requests a second", "Empty: no rate limit.")
    start_rate = text_field("First rate", "Requests a second.")
    max_rate = text_field("Highest rate")
    step_seconds = text_field("Seconds at each rate")
    max_concurrency = text_field("Maximum concurrency", "Empty: no limit, or 32 where there is no rate.")
    ttft_ms = text_field("TTFT, ms")
    tpot_ms = text_field("TPOT, ms")
    e2el_ms = text_field("End-to-end latency, ms")
    model = text_field("Model", "Default: the one that is probed.")
    backend = forms.ChoiceField(label="Route", choices=_BACKENDS, required=False)
    burstiness = text_field("Burstiness", "1 is a Poisson process, and less is burstier.")
    num_warmups = text_field("Warm-up requests")

    def __init__(self, data: Any, endpoint: EndpointView, is_sweep: bool) -> None:
        defaults = {name: field.default for name, field in RunRequest.model_fields.items() if name in self.base_fields}
        limits = {name: f"{limit:.10g}" for name, limit in slo_limits(endpoint).items()}
        super().__init__(data, initial=defaults | limits, label_suffix="")
        self._given = {"endpoint": endpoint.row.name, "sweep": is_sweep}
        for name in SINGLE_RUN_FIELDS if is_sweep else SWEEP_FIELDS:
            del self.fields[name]
        targets = [(replica.row.key, f"the replica {replica.row.key}") for replica in reachable_replicas(endpoint)]
        gateway = [("", f"the gateway {url}")] if (url := endpoint.row.spec.gateway_url) else []
        self.fields["replica"].choices = gateway + targets or [("", endpoint.row.spec.url)]  # type: ignore[attr-defined]

    @property
    def groups(self) -> list[tuple[str, list[forms.BoundField]]]:
        return [(title, [self[name] for name in names if name in self.fields]) for title, names in _GROUPS.items()]

    @property
    def other_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in ("model", "backend", "burstiness", "num_warmups")]

    def spec(self) -> RunRequest | None:
        if not self.is_valid():
            return None
        return self.validated(
            RunRequest, {name: text for name, text in self.cleaned_data.items() if text} | self._given
        )


class UploadForm(SpecForm):
    endpoint = forms.ChoiceField(
        label="Endpoint",
        required=False,
        help_text="An endpoint's latest sweep sets its capacity.",
        widget=NameSelect,
        error_messages={"invalid_choice": "There is no endpoint of that name."},
    )
    replicas = text_field("Replicas", "How many took the load. A file does not say, and capacity is per replica.")
    label = text_field("Label", "Default: the file's.")

    def __init__(self, data: Any, endpoint_name: str) -> None:
        super().__init__(data, initial={"endpoint": endpoint_name}, label_suffix="")
        names = Endpoint.objects.values_list("name", "name")
        self.fields["endpoint"].choices = [("", "none of those watched"), *names]  # type: ignore[attr-defined]

    def spec(self) -> UploadSpec | None:
        if not self.is_valid():
            return None
        return self.validated(UploadSpec, {name: text for name, text in self.cleaned_data.items() if text})
