"""Forms only carry text to the same specs that the API and fleet.yaml use, and carry their errors back."""

from typing import Any, TypeVar

from django import forms
from pydantic import BaseModel, ValidationError

from gpulse.common.errors import describe_validation_error
from gpulse.diagnosis.changes import ConfigFormat

Spec = TypeVar("Spec", bound=BaseModel)
CONFIG_FORMAT_NAMES = {
    ConfigFormat.FLAGS: "Command-line flags",
    ConfigFormat.RAY: "Ray Serve engine_kwargs",
    ConfigFormat.KUBERNETES: "Kubernetes args",
    ConfigFormat.MODEL_ENDPOINT: "VMware ModelEndpoint",
    ConfigFormat.RUNPOD: "RunPod variables",
}
CONFIG_FORMAT_CHOICES = [("", "whatever the log suggests"), *CONFIG_FORMAT_NAMES.items()]


def text_field(label: str, help_text: str = "", placeholder: str = "", rows: int = 0) -> forms.CharField:
    attributes = {"placeholder": placeholder, "spellcheck": "false"}
    widget = forms.Textarea({**attributes, "rows": rows}) if rows else forms.TextInput(attributes)
    return forms.CharField(label=label, help_text=help_text, required=False, widget=widget)


class SpecForm(forms.Form):
    def validated(self, kind: type[Spec], values: dict[str, Any]) -> Spec | None:
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            for problem in error.errors():
                parts = [str(part) for part in problem["loc"]]
                name = next((name for name in ("__".join(parts), *parts) if name in self.fields), "")
                field = self.fields.get(name)
                self.add_error(
                    name if field else None, f"{field.label if field else 'This'} {describe_validation_error(problem)}."
                )
            return None
