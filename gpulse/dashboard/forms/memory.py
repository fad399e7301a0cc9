"""The forms of the Fit and Compatibility pages."""

from typing import Any

from django import forms

from fleet.cached_rows import current_nodes
from gpulse.dashboard.forms.base import CONFIG_FORMAT_NAMES, SpecForm, text_field
from gpulse.dashboard.forms.name_select import NameSelect
from gpulse.diagnosis.memory.settings import NEWEST_VLLM


class FitForm(SpecForm):
    model = text_field("Model", "A Hugging Face id, or paste its config.json.", "Qwen/Qwen3-8B", rows=2)
    gpus = text_field("GPUs", "By name or size, in rank order.", "2x H100")
    node = forms.ChoiceField(
        label="Or a node",
        help_text="Beside what runs there now.",
        required=False,
        widget=NameSelect,
        error_messages={"invalid_choice": "There is no node of that name."},
    )
    engine_version = text_field("Engine version", f"Default: the image's, or {NEWEST_VLLM}.", NEWEST_VLLM)
    fixes_as = forms.ChoiceField(
        label="Write changes as",
        choices=[("", "the same format"), *CONFIG_FORMAT_NAMES.items()],
        required=False,
    )
    launch = text_field(
        "Launch settings",
        "Flags or a command, a Kubernetes or compose manifest, a Ray Serve or vLLM config, a ModelEndpoint or RunPod"
        " variables. Nothing here is stored.",
        "--max-model-len 32k --tensor-parallel-size 2",
        rows=4,
    )

    def __init__(self, data: Any = None, initial: dict[str, str] | None = None) -> None:
        super().__init__(data, initial=initial, label_suffix="")
        node = self.fields["node"]
        assert isinstance(node, forms.ChoiceField)
        node.choices = [("", "none"), *((row.name, row.name) for row in current_nodes())]
        self.fields["gpus"].widget.attrs["list"] = "gpu-models"


class CompatibilityForm(SpecForm):
    vllm = text_field("vLLM", placeholder="0.32.0")
    sglang = text_field("SGLang", placeholder="1.0.1")
    torch = text_field("PyTorch", placeholder="2.8.0+cu128")
    cuda = text_field("CUDA", placeholder="12.8")
    targets = text_field("Compiled for", placeholder="sm_80 sm_90")
    dtype = text_field("dtype", placeholder="bfloat16")
    quantization = text_field("Quantization", placeholder="mxfp4")
    architecture = text_field("Architecture", placeholder="Qwen3ForCausalLM")
