"""The base class and field helpers of the forms.

A form has no validation rules of its own. It passes its text to the pydantic model that the API and fleet.yaml also
use, and shows that model's errors.
"""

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
    def filled_values(self) -> dict[str, Any]:
        """Return the values of the fields that were filled in, or nothing if the form is not valid."""
        return {name: value for name, value in self.cleaned_data.items() if value} if self.is_valid() else {}

    def validated(self, model: type[Spec], values: dict[str, Any]) -> Spec | None:
        """Return `values` as an instance of `model`, or add the model's errors to the form and return None."""
        try:
            return model.model_validate(values)
        except ValidationError as error:
            for problem in error.errors():
                parts = [str(part) for part in problem["loc"]]
                name = next((name for name in ("__".join(parts), *parts) if name in self.fields), "")
                field = self.fields.get(name)
                self.add_error(
                    name if field else None, f"{field.label if field else 'This'} {describe_validation_error(problem)}."
                )
            return None
