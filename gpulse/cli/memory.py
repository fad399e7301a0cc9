"""`gpulse memory` and `gpulse fit`. They need no server, and no network unless the model is a hub id."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gpulse.cli.log_input import open_log
from gpulse.cli.memory_text import breakdown_text, fit_text
from gpulse.common.errors import InputError
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import Launch, LaunchError, merge, parse_words, validate_launch
from gpulse.diagnosis.launch_files import MAX_SETTINGS_CHARACTERS, ParsedLaunch, read_settings
from gpulse.diagnosis.memory.breakdown import build_breakdown
from gpulse.diagnosis.memory.checkpoint import checkpoint_bytes
from gpulse.diagnosis.memory.config import MAX_CONFIG_BYTES, parse_config, read_shape
from gpulse.diagnosis.memory.evidence import AssignedGpu, LaunchEvidence
from gpulse.diagnosis.memory.fit import FitVerdict
from gpulse.diagnosis.memory.fit_request import checked_version, predict_fit
from gpulse.diagnosis.memory.gpus import GpuDevice, GpuSpecError, named_devices, parse_size, sized_device
from gpulse.diagnosis.memory.results import memory_out
from gpulse.diagnosis.memory.settings import PARTITION
from gpulse.diagnosis.memory.shape import ModelShape, ShapeError
from gpulse.diagnosis.memory.startup_log import read_log_file

_MIN_WEIGHTS_FILE_BYTES = 1024  # a Git LFS pointer stands in for a file that was not fetched


@dataclass(frozen=True)
class MemoryOptions:
    model: str | None
    gpus: Sequence[str]
    cuda_total: str | None
    version: str | None
    settings_file: Path | None
    words: Sequence[str]
    form: ConfigFormat | None
    as_json: bool


def memory(log_name: str, given: MemoryOptions) -> int:
    written = _read_launch(given)
    with open_log(log_name) as pieces:
        log = read_log_file(pieces)
    if not log.has_figures:
        raise InputError(
            f"{log_name}: no memory figure is in this log. Give it from the start, with its 'Model loading took' and"
            " 'KV cache' lines; if it crashed before them, try `gpulse diagnose`"
        )
    shape = _read_model(given.model, written.launch) if given.model else None
    seats = [AssignedGpu(device) for device in _devices(given)]
    ledger = build_breakdown(LaunchEvidence(written.launch, written.version, shape, log, seats))
    answer = memory_out(ledger, written.form, written.notes)
    print(answer.model_dump_json(indent=2, ensure_ascii=True) if given.as_json else "\n".join(breakdown_text(answer)))
    return 0


def fit(given: MemoryOptions) -> int:
    written, devices = _read_launch(given), _devices(given)
    if not devices:
        raise InputError("give the cards with --gpu NAME, or the size that CUDA sees with --cuda-total SIZE")
    if not (model := given.model or written.launch.model):
        raise InputError("give --model: a config.json, a model's folder or a Hugging Face id")
    shape = _read_model(model, written.launch)
    with _as_input_error():
        answer = predict_fit(shape, written.launch, written.version, devices, written.form, written.notes)
    print(answer.model_dump_json(indent=2, ensure_ascii=True) if given.as_json else "\n".join(fit_text(answer)))
    return 1 if answer.verdict is FitVerdict.WILL_NOT_START else 0


@contextmanager
def _as_input_error(name: object = None) -> Iterator[None]:
    where = f"{name}: " if name else ""
    try:
        yield
    except OSError as error:
        raise InputError(f"{where}{(error.strerror or 'cannot be read').lower()}") from None
    except (LaunchError, GpuSpecError, ShapeError) as error:
        raise InputError(f"{where}{error}") from None


def _devices(given: MemoryOptions) -> list[GpuDevice]:
    with _as_input_error():
        devices = named_devices(given.gpus)
        if given.cuda_total is None:
            return devices
        sized = sized_device(parse_size(given.cuda_total))
    # With both, the name gives the kind of card and the size its memory.
    return [replace(sized, name=device.name, capability=device.capability) for device in devices] or [sized]


def _read_file(path: Path, limit: int) -> bytes:
    if str(path) == "-":
        return sys.stdin.buffer.read(limit + 1)
    with path.open("rb") as file:
        return file.read(limit + 1)


def _read_settings_file(path: Path) -> ParsedLaunch:
    with _as_input_error(path):
        return read_settings(_read_file(path, 4 * MAX_SETTINGS_CHARACTERS))


def _read_launch(given: MemoryOptions) -> ParsedLaunch:
    """The words after `--` win over the file that they name with `--config`, and both over `--launch`."""
    written = _read_settings_file(given.settings_file) if given.settings_file else ParsedLaunch(Launch())
    with _as_input_error():
        own = parse_words(given.words)
        if "config" in own.flags:
            own = merge(_read_settings_file(Path(own.flags["config"])).launch, own)
        launch = merge(written.launch, own)
        if PARTITION in os.environ and PARTITION not in launch.environment:
            launch = launch.changed({}, {PARTITION: os.environ[PARTITION]})
        validate_launch(launch)
        version = checked_version(given.version) if given.version else written.version
    return replace(written, launch=launch, version=version, form=given.form or written.form)


def _read_model(name: str, launch: Launch) -> ModelShape:
    path = Path(name).expanduser()
    with _as_input_error(name):
        if path.is_dir():
            return _read_folder(path)
        if (
            name == "-"
            or path.exists()
            or (name.endswith(".json") and "://" not in name)
            or name.startswith(("/", ".", "~"))
        ):
            return read_shape(parse_config(_read_file(path, MAX_CONFIG_BYTES)))
        return _read_from_hub(name, launch)


def _read_folder(folder: Path) -> ModelShape:
    if (folder / "refs/main").is_file():  # a model's folder in the hub's cache
        folder = folder / "snapshots" / (folder / "refs/main").read_text(errors="replace").strip()
    if not (folder / "config.json").exists():
        raise ShapeError("there is no config.json in this folder")
    sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
    file_bytes = checkpoint_bytes(sizes, lambda name: sizes[name] if sizes[name] > _MIN_WEIGHTS_FILE_BYTES else None)
    return read_shape(parse_config(_read_file(folder / "config.json", MAX_CONFIG_BYTES)), file_bytes)


def _read_from_hub(name: str, launch: Launch) -> ModelShape:
    import asyncio

    from gpulse.clients.hub import HubError, fetch_model

    try:
        model = asyncio.run(fetch_model(name, launch.value("revision"), os.environ.get("HF_TOKEN", "").strip()))
    except HubError as error:
        raise InputError(str(error)) from None
    return read_shape(parse_config(model.config), model.file_bytes)
