"""The form of the page that breaks down GPU memory from a start-up log. The log itself is read as an upload."""

from typing import Any

from django import forms

from gpulse.dashboard.forms.base import CONFIG_FORMAT_NAMES, SpecForm, text_field


class MemoryLogForm(SpecForm):
    gpus = text_field("GPUs", "By name or size, in rank order.", "RTX 4090, RTX 5070 Ti")
    engine_version = text_field("Engine version", "Optional. Default: the log's.")
    fixes_as = forms.ChoiceField(
        label="Write changes as",
        choices=[("", "the same format"), *CONFIG_FORMAT_NAMES.items()],
        required=False,
    )
    model = text_field(
        "Model",
        "Optional. A Hugging Face id, or paste its config.json. It fills in the GPUs that logged nothing.",
        "google/gemma-4-31B-it",
        rows=2,
    )
    launch = text_field(
        "Launch settings",
        "Optional. Flags, a command or a manifest, for the settings that the log does not show.",
        "--pipeline-parallel-size 2 --gpu-memory-utilization 0.94",
        rows=2,
    )

    def __init__(self, data: Any = None) -> None:
        super().__init__(data, label_suffix="")
        self.fields["gpus"].widget.attrs["list"] = "gpu-models"
