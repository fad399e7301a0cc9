"""The form that imports an endpoint's load history from a file."""

from typing import Any

from django import forms

from endpoints.history_import.file import COLUMNS
from endpoints.models import Endpoint
from gpulse.dashboard.forms.name_select import NameSelect


class HistoryImportForm(forms.Form):
    endpoint = forms.ModelChoiceField(
        Endpoint.objects.order_by("name"),
        to_field_name="name",
        label="Endpoint",
        empty_label="choose one",
        widget=NameSelect,
        error_messages={"required": "Choose an endpoint.", "invalid_choice": "There is no endpoint of that name."},
    )
    metric = forms.ChoiceField(
        label="Metric",
        required=False,
        choices=[("", "as the file's columns say"), *((name, name) for name in COLUMNS)],
        help_text="Only for a Prometheus response, which does not say what its values are.",
    )
    file = forms.FileField(
        label="History file", error_messages={"required": "Choose a file.", "empty": "The file is empty."}
    )

    def __init__(self, data: Any, files: Any, endpoint_name: str) -> None:
        super().__init__(data, files, initial={"endpoint": endpoint_name}, label_suffix="")
        self.fields["endpoint"].label_from_instance = lambda endpoint: endpoint.name  # type: ignore[attr-defined]
