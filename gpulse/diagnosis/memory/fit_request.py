"""Turns a user's `fit` request into a prediction, with a note for everything that had to be assumed."""

import re
from collections.abc import Iterator, Sequence

from gpulse.diagnosis.accounting import parse_version
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import Launch, LaunchError
from gpulse.diagnosis.memory.estimate import FigureBasis
from gpulse.diagnosis.memory.fit import predict
from gpulse.diagnosis.memory.gpus import MAX_DEVICES, GpuDevice, GpuSpecError
from gpulse.diagnosis.memory.oom_causes import WEIGHTS_OOM
from gpulse.diagnosis.memory.quantization import CONVERTED_ON_LOADING
from gpulse.diagnosis.memory.results import FitOut, fit_out
from gpulse.diagnosis.memory.settings import NEWEST_VLLM, Parallelism
from gpulse.diagnosis.memory.shape import ModelShape
from gpulse.diagnosis.memory.sizing import LaunchScenario


def checked_version(text: str | None) -> str | None:
    """Normalize a version such as `v0.11` or `vllm==0.11.0`. Return None for `latest`, and raise for anything else."""
    if not text or text.strip().lower() == "latest":
        return None
    version = re.sub(r"(?i)^(?:[a-z/-]+(?:==|[ :]))?v?", "", text.strip())[:40]
    if parse_version(version) is None:
        raise LaunchError(f"{text[:30]!r} is not a version such as 0.32.0")
    return version


def predict_fit(
    shape: ModelShape,
    launch: Launch,
    version: str | None,
    devices: Sequence[GpuDevice],
    form: ConfigFormat,
    notes: Sequence[str] = (),
) -> FitOut:
    """Predict a launch on these GPUs. A single GPU given by name or size is repeated as often as the launch needs."""
    needed = Parallelism.of(launch).size
    if needed > MAX_DEVICES:
        raise GpuSpecError(f"the parallel sizes come to more than {MAX_DEVICES} GPUs")
    if not devices:
        raise GpuSpecError("no GPU is given")
    if len(devices) == 1 and devices[0].basis is not FigureBasis.MEASURED:
        devices = [devices[0]] * needed
    scenario = LaunchScenario(shape, launch, version, devices)
    prediction, notes = predict(scenario), [*notes, *assumptions_of(scenario)]
    is_too_heavy = prediction.failure and prediction.failure.cause == WEIGHTS_OOM
    if is_too_heavy and not (scenario.settings.quantization or shape.file_bytes):
        notes.append("The config has no quantization_config, so the weights were taken to be unquantized.")
    return fit_out(prediction, form, notes)


def assumptions_of(scenario: LaunchScenario) -> Iterator[str]:
    shape, settings, version = scenario.shape, scenario.settings, parse_version(scenario.version)
    parallel = settings.parallel
    if settings.engine == "vllm" and version is None:
        yield f"No version was given, so this is for vLLM {NEWEST_VLLM}. Releases before 0.34 count differently."
    elif settings.engine == "vllm" and version and version[:2] > (parse_version(NEWEST_VLLM) or version)[:2]:
        yield f"vLLM {scenario.version} is newer than gpulse knows, so {NEWEST_VLLM}'s accounting was assumed."
    if len(scenario.devices) > parallel.size and scenario.devices[0].basis is not FigureBasis.MEASURED:
        yield f"The launch uses {parallel.size} of the {len(scenario.devices)} GPUs: its parallel sizes say how many."
    if shape.layers and shape.max_context is None and not scenario.launch.count("max-model-len"):
        yield f"The config gives no context length, so {settings.context:,} tokens were assumed."
    if settings.quantization and settings.quantization.is_guess and not shape.file_bytes:
        yield f"The size of {settings.quantization.method} weights is a guess. Give a directory or a hub id instead."
    if settings.quantization and not shape.quantization and settings.quantization.method not in CONVERTED_ON_LOADING:
        yield f"The config is of an unquantized model. The launch needs its {settings.quantization.method} checkpoint."
    if parallel.data > 1:
        yield f"Each of the {parallel.data} data-parallel engines has a KV cache of this size."
    if scenario.layout.is_hybrid and settings.engine == "vllm":
        how = "understates them" if settings.version < (0, 21, 0) else "counts them in requests of the full context"
        yield f"A hybrid model's tokens have no fixed size. They are given as this release logs them, which {how}."
    if any(device.is_unified for device in scenario.devices[: parallel.size]):
        yield "This memory is also the machine's RAM. Other programs cannot use what the engine takes."
    if settings.engine == "sglang":
        yield "SGLang's fraction is of the memory free at its start, for weights and KV cache. The rest lies outside."
    if settings.engine == "tgi":
        yield "TGI keeps a tenth of its fraction free, and gives the KV cache what is left after its warm-up."
