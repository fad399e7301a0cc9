"""Builds a `Plan` from the flags, and lists the flags that will have no effect."""

import json
import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import ValidationError

from gpulse.bench.cli.flags import SAMPLING, flag_of
from gpulse.bench.plan import Backend, Plan, SweepSettings
from gpulse.common.errors import InputError, describe_validation_error

_ROUTE_ENDINGS = {"openai-chat": "chat/completions", "openai-embeddings": "embeddings"}
_COPIED = "backend endpoint model served_model_name lora_modules lora_assignment seed max_concurrency num_warmups"
# For each dataset: the plan's field, the flag that sets it, and its default.
_LENGTHS: dict[str, dict[str, tuple[str, int | None]]] = {
    "random": {
        "input_len": ("random_input_len", None),
        "output_len": ("random_output_len", None),
        "prefix_len": ("random_prefix_len", None),
    },
    "prefix_repetition": {
        "input_len": ("prefix_repetition_suffix_len", 256),
        "output_len": ("prefix_repetition_output_len", 128),
        "prefix_len": ("prefix_repetition_prefix_len", 256),
        "num_prefixes": ("prefix_repetition_num_prefixes", 10),
    },
    "sharegpt": {"output_len": ("sharegpt_output_len", None)},
    "custom": {"output_len": ("custom_output_len", 256)},
}
_RAMP = ("strategy", "start_rps", "end_rps")
_FLAGS_OF_FIELDS = {
    "ready_timeout_seconds": "ready_check_timeout_sec",
    "request_timeout_seconds": "request_timeout_sec",
    "percentiles": "metric_percentiles",
    "input_range_ratio": "random_range_ratio",
    "output_range_ratio": "random_range_ratio",
    "extra_body": "extra_body or a sampling flag",
}


def plan_of(flags: Namespace) -> Plan:
    _check_choices(flags)
    lengths = _lengths(flags)
    fields = {name: getattr(flags, name) for name in (*_COPIED.split(), "request_id_prefix")} | {
        **{name: value for name, (_, value) in lengths.items()},
        **(_range_ratios(flags.random_range_ratio) if flags.dataset_name == "random" else {}),
        "label": flags.label or None,
        "num_prompts": None if flags.sweep or wants_whole_file(flags) else flags.num_prompts,
        "request_rate": None if flags.request_rate == math.inf else flags.request_rate,
        "ramp_up": flags.ramp_up_strategy and _given(flags, "ramp_up", _RAMP),
        "sweep": _given(flags, "sweep", tuple(SweepSettings.model_fields)) if flags.sweep else None,
        "ready_timeout_seconds": flags.ready_check_timeout_sec,
        "request_timeout_seconds": flags.request_timeout_sec,
        "ignore_eos": flags.ignore_eos or flags.dataset_name == "random",
        "extra_body": _body(flags),
        "percentiles": flags.metric_percentiles.split(","),
        "goodput": flags.goodput and _objective(flags.goodput),
    }
    burstiness = None if flags.burstiness == math.inf else flags.burstiness
    try:
        return Plan(burstiness=burstiness, **{name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        field, part, *_ = (*problem["loc"], "", "")
        names = _FLAGS_OF_FIELDS | {name: flag for name, (flag, _) in lengths.items()}
        name = f"{field}_{part}" if part and field in ("ramp_up", "sweep") else names.get(str(field), str(field))
        raise InputError(f"{flag_of(name) if name else ''} {describe_validation_error(problem)}") from None


def wants_whole_file(flags: Namespace) -> bool:
    return flags.dataset_name == "custom" and flags.num_prompts is not None and flags.num_prompts <= 0


def _check_choices(flags: Namespace) -> None:
    for name, known in (("backend", get_args(Backend)), ("dataset_name", tuple(_LENGTHS))):
        if (given := getattr(flags, name)) not in known:
            raise InputError(f"{flag_of(name)} {given} is not supported; gpulse has {', '.join(known)}")
    needs_file = flags.dataset_name in ("sharegpt", "custom")
    if needs_file and not flags.dataset_path:
        raise InputError(f"--dataset-name {flags.dataset_name} needs --dataset-path")
    if flags.dataset_path and not needs_file:
        raise InputError("--dataset-path needs --dataset-name sharegpt or custom")
    if flags.endpoint:
        path, ending = flags.endpoint.partition("?")[0].rstrip("/"), _ROUTE_ENDINGS.get(flags.backend, "completions")
        if path.endswith("chat/completions") and ending == "completions":
            raise InputError("that --endpoint is for chat, so it needs --backend openai-chat")
        if not path.endswith(ending):
            raise InputError(f"with --backend {flags.backend}, --endpoint must end in {ending}")
    if flags.chat_template_kwargs and flags.backend != "openai-chat":
        raise InputError("--chat-template-kwargs needs --backend openai-chat, since only the server has the template")
    if not flags.sweep and (stray := _given(flags, "sweep", tuple(SweepSettings.model_fields))):
        raise InputError(f"{flag_of('sweep_' + next(iter(stray)))} is for `gpulse bench sweep`")


def _given(flags: Namespace, group: str, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(flags, f"{group}_{name}")) is not None}


def _lengths(flags: Namespace) -> dict[str, tuple[str, int | None]]:
    """Return, for each length field of the plan, the flag that takes effect and its value."""
    lengths = {}
    for field, (flag, default) in _LENGTHS[flags.dataset_name].items():
        is_general = field == "output_len" or (field == "input_len" and flags.dataset_name == "random")
        winner = field if is_general and getattr(flags, field) is not None else flag
        value = default if getattr(flags, winner) is None else getattr(flags, winner)
        lengths[field] = winner, None if value == -1 and flags.dataset_name == "custom" else value
    return lengths


def _range_ratios(text: str | None) -> dict[str, object]:
    if not (text or "").lstrip().startswith("{"):
        return {"input_range_ratio": text, "output_range_ratio": text}
    try:
        ratios = json.loads(text or "")
        return {"input_range_ratio": ratios["input"], "output_range_ratio": ratios["output"]}
    except (ValueError, KeyError, RecursionError):
        raise InputError('--random-range-ratio must be a number, or {"input": R, "output": R}') from None


def _objective(pairs: list[str]) -> dict[str, str]:
    limits = {name: limit for name, _, limit in (pair.partition(":") for pair in " ".join(pairs).split())}
    if not limits or not set(limits) <= {"ttft", "tpot", "e2el"}:
        raise InputError("--goodput takes ttft:MS, tpot:MS or e2el:MS")
    return {f"{name}_ms": limit for name, limit in limits.items()}


def _body_flags(flags: Namespace) -> tuple[str, ...]:
    if flags.backend == "openai-embeddings":
        return ()
    return (*SAMPLING, "chat_template_kwargs" if flags.backend == "openai-chat" else "logprobs")


def _body(flags: Namespace) -> dict[str, object]:
    given = {name: getattr(flags, name) for name in _body_flags(flags) if getattr(flags, name) is not None}
    return {**given, **flags.extra_body}


def unused_flag_notices(flags: Namespace) -> Iterator[str]:
    """Yield a note for each flag that has no effect in this run. vLLM ignores these silently."""
    used = {flag for flag, _ in _lengths(flags).values()}
    used |= {"random_range_ratio"} if flags.dataset_name == "random" else set()
    of_datasets = [flag for lengths in _LENGTHS.values() for flag, _ in lengths.values()]
    reasons = {
        name: "another length or dataset is in use"
        for name in (*of_datasets, "input_len", "random_range_ratio")
        if name not in used
    }
    reasons |= {
        name: "this backend does not take it" for name in (*SAMPLING, "logprobs") if name not in _body_flags(flags)
    }
    if not flags.ramp_up_strategy:
        reasons |= dict.fromkeys(("ramp_up_start_rps", "ramp_up_end_rps"), "it needs --ramp-up-strategy")
    if not flags.save_result and not flags.append_result:
        reasons |= dict.fromkeys(("result_dir", "result_filename"), "nothing is saved without --save-result")
    if flags.sweep:
        reasons["num_prompts"] = "a step sends its rate times --sweep-step-seconds"
    yield from (
        f"{flag_of(name)} is ignored: {why}." for name, why in reasons.items() if getattr(flags, name) is not None
    )
    if flags.save_detailed and (flags.sweep or not (flags.save_result or flags.append_result)):
        yield "--save-detailed is ignored: it is for a single run with --save-result."
    if flags.sweep and flags.max_concurrency:
        yield "A sweep counts the wait for a slot, so the limit that it finds may be that of --max-concurrency."
    if flags.dataset_name == "custom" and flags.backend in ("openai", "vllm") and not flags.skip_chat_template:
        yield "Prompts are sent as they are, as with --skip-chat-template. For the template, use --backend openai-chat."
    if flags.dataset_name == "sharegpt":
        yield "ShareGPT's lengths are estimated at 4 bytes a token; the result has the server's counts."
