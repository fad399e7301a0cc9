"""Parses the flags of `vllm bench serve` 0.11 to 0.35, plus gpulse's own.

It uses argparse, as vLLM does, so that list values and abbreviated flags behave the same.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from typing import NoReturn

from gpulse.common.errors import InputError

SAMPLING = ("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
_OTHER_DATASET = """
sonnet-input-len sonnet-output-len sonnet-prefix-len spec-bench-output-len spec-bench-category blazedit-min-distance
blazedit-max-distance hf-subset hf-split hf-name hf-output-len no-stream no-reranker bfcl-categories
asr-max-audio-len-sec asr-min-audio-len-sec custom-ensure-client-side-data random-mm-base-items-per-request
random-mm-num-mm-items-range-ratio random-mm-limit-mm-per-prompt random-mm-bucket-config random-mm-video-encode-fps
timed-trace-chunk-hash-size timed-trace-sec-multiplier timed-trace-label-timestamp timed-trace-label-input-length
timed-trace-label-output-length timed-trace-label-hash-ids speed-bench-dataset-subset speed-bench-output-len
speed-bench-category no-self-timed
"""
# vLLM flags that gpulse accepts but ignores, with a note. Ignoring them changes no measurement.
IGNORED = {
    **dict.fromkeys(
        ("tokenizer", "tokenizer-mode", "trust-remote-code", "skip-tokenizer-init"),
        "token counts come from the server's usage",
    ),
    **dict.fromkeys(
        ("plot-timeline", "timeline-itl-thresholds", "plot-dataset-stats"),
        "the command draws no plots; upload the result to a gpulse server for charts",
    ),
    "log-config-file": "the command keeps no log",
    **dict.fromkeys(_OTHER_DATASET.split(), "it is for a dataset that is not in use"),
}
UNSUPPORTED = {
    "use-beam-search": "beam search cannot be streamed",
    "profile": "start and stop the server's profiler yourself",
    "self-timed": "gpulse replays no traces",
    "enable-multimodal-chat": "gpulse sends only text",
    "config": "give the file's settings as flags",
}
_ONLY_AS_DEFAULT = {"random_batch_size": 1, "probe_request_rate": 0}
_USAGE = """gpulse bench [serve] [FLAGS]
       gpulse bench sweep --goodput ttft:MS [tpot:MS] [e2el:MS] [FLAGS]
       gpulse bench compare BEFORE AFTER [--threshold [KEY=]PERCENT]..."""


class BenchArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message.removeprefix("argument "))

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        flags, unknown = self.parse_known_args([_with_dashes(argument) for argument in arguments])
        # Errors repeat only flag names, because an unrecognised argument may be part of an API key.
        if names := [argument.partition("=")[0] for argument in unknown if argument.startswith("--")]:
            raise InputError(f"gpulse bench does not know {', '.join(names)}")
        if unknown:
            raise InputError("there is a value that belongs to no flag; check the quotes")
        return flags


def _with_dashes(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument


def _json_object(text: str) -> dict[str, object]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except (ValueError, RecursionError):
        pass
    raise argparse.ArgumentTypeError("must be a JSON object")


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    parser = BenchArgumentParser(
        usage=_USAGE,
        description="Load-test an OpenAI-compatible endpoint with the flags of `vllm bench serve`. The key is read from"
        " OPENAI_API_KEY. Exits 1 if every request fails, or no rate of a sweep passes.",
    )
    for add_group in (_add_target, _add_prompts, _add_load, _add_request, _add_output, _add_sweep):
        add_group(parser)
    for name in (*IGNORED, *UNSUPPORTED):
        parser.add_argument(f"--{name}", nargs="*", help=argparse.SUPPRESS)
    for name, default in _ONLY_AS_DEFAULT.items():
        parser.add_argument(flag_of(name), type=float, default=default, help=argparse.SUPPRESS)
    flags = parser.parse(arguments)
    for name, reason in UNSUPPORTED.items():
        if _is_given(flags, name):
            raise InputError(f"--{name} is not supported: {reason}")
    for name, default in _ONLY_AS_DEFAULT.items():
        if getattr(flags, name) != default:
            raise InputError(f"{flag_of(name)} is not supported, other than as {default}")
    return flags


def ignored_flag_notices(flags: argparse.Namespace) -> Iterator[str]:
    return (f"--{name} is ignored: {reason}." for name, reason in IGNORED.items() if _is_given(flags, name))


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _is_given(flags: argparse.Namespace, name: str) -> bool:
    return getattr(flags, name.replace("-", "_")) is not None


def _add_target(parser: BenchArgumentParser) -> None:
    add = parser.add_argument_group("target").add_argument
    add("--backend", "--endpoint-type", default="openai", help="openai, vllm, openai-chat or openai-embeddings")
    add("--base-url", metavar="URL", help="in place of --host and --port")
    add("--host", default="127.0.0.1", help="default: 127.0.0.1")
    add("--port", type=int, default=8000, help="default: 8000")
    add("--endpoint", metavar="PATH", help="default: the backend's, such as /v1/completions")
    add("--model", help="default: the first in /v1/models")
    add("--served-model-name", metavar="NAME", help="the name to send, where it is not --model")
    add("--lora-modules", nargs="+", metavar="NAME", help="LoRA adapters to request instead of the model")
    add("--lora-assignment", choices=["random", "round-robin"])
    add("--header", nargs="*", action="extend", default=[], metavar="NAME=VALUE")
    add("--ca-file", metavar="FILE", help="trust only this certificate authority")
    add("--insecure", action="store_true", help="do not check the server's certificate")


def _add_prompts(parser: BenchArgumentParser) -> None:
    add = parser.add_argument_group("prompts").add_argument
    add("--dataset-name", default="random", metavar="NAME", help="random, prefix_repetition, sharegpt or custom")
    add("--dataset-path", metavar="FILE", help='ShareGPT\'s JSON, or lines of {"prompt": ...}')
    add("--num-prompts", type=int, metavar="N", help="default: 1000")
    add("--seed", type=int, metavar="N", help="the same prompts every run. Default: new ones")
    add("--input-len", type=int, metavar="N", help="overrides --random-input-len")
    add("--output-len", type=int, metavar="N", help="overrides each dataset's output length")
    add("--random-range-ratio", metavar="R", help='lengths vary by this share, or by {"input": R, "output": R}')
    for name, default in {
        "random-input-len": 1024,
        "random-output-len": 128,
        "random-prefix-len": 0,
        "prefix-repetition-prefix-len": 256,
        "prefix-repetition-suffix-len": 256,
        "prefix-repetition-num-prefixes": 10,
        "prefix-repetition-output-len": 128,
        "sharegpt-output-len": "about that of the recorded response",
        "custom-output-len": '256; -1 takes each line\'s "output_tokens"',
    }.items():
        add(f"--{name}", type=int, metavar="N", help=f"default: {default}")
    add("--no-oversample", action="store_true", help="send fewer prompts rather than repeat any")
    add("--disable-shuffle", action="store_true", help="take a file's first prompts, in order")
    add("--skip-chat-template", "--custom-skip-chat-template", action="store_true", help="gpulse applies none anyway")


def _add_load(parser: BenchArgumentParser) -> None:
    add = parser.add_argument_group("load").add_argument
    add("--request-rate", type=float, metavar="RPS", help="default: inf, all at once")
    add("--burstiness", type=float, default=1, metavar="B", help="1 is Poisson, less is burstier, inf is even")
    add("--max-concurrency", type=int, metavar="N")
    add("--ramp-up-strategy", choices=["linear", "exponential"])
    add("--ramp-up-start-rps", type=float, metavar="RPS")
    add("--ramp-up-end-rps", type=float, metavar="RPS")
    add("--num-warmups", type=int, metavar="N", help="requests sent first, and not measured")
    add("--ready-check-timeout-sec", type=float, metavar="S", help="wait this long for a first response")
    add("--request-timeout-sec", type=float, metavar="S", help="a slower request fails. Default: 1800")


def _add_request(parser: BenchArgumentParser) -> None:
    add = parser.add_argument_group("request body").add_argument
    add("--ignore-eos", action="store_true", help="always on for random prompts")
    for name in (*SAMPLING, "logprobs"):
        add(flag_of(name), type=int if name in ("top_k", "logprobs") else float, metavar="X")
    add("--chat-template-kwargs", type=_json_object, metavar="JSON", help="for openai-chat")
    add("--extra-body", type=_json_object, default={}, metavar="JSON", help="overrides the rest; null removes a key")
    add("--request-id-prefix", metavar="TEXT", help="prefix of the X-Request-Id header")


def _add_output(parser: BenchArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--percentile-metrics", metavar="LIST", help="latencies to print. Default: ttft,tpot,itl. Also e2el")
    add("--metric-percentiles", default="99", metavar="LIST", help="default: 99")
    add("--goodput", nargs="+", action="extend", metavar="METRIC:MS", help="the SLO: limits on ttft, tpot or e2el")
    add("--save-result", action="store_true")
    add("--save-detailed", action="store_true", help="with every request's times, text and error")
    add("--append-result", action="store_true", help="add a line to the file")
    add("--result-dir", metavar="DIR")
    add("--result-filename", metavar="FILE")
    add("--metadata", nargs="*", action="extend", default=[], metavar="KEY=VALUE", help="saved with the result")
    add("--label", help="saved, and the start of the file's name")
    add("--disable-tqdm", action="store_true", help="show no progress")


def _add_sweep(parser: BenchArgumentParser) -> None:
    add = parser.add_argument_group("sweep").add_argument
    add("--sweep", action="store_true", help="the same as `gpulse bench sweep`")
    add("--sweep-start-rate", type=float, metavar="RPS", help="default: 1")
    add("--sweep-max-rate", type=float, metavar="RPS", help="default: 256")
    add("--sweep-step-seconds", type=float, metavar="S", help="default: 30")
    add("--sweep-least-prompts", type=int, metavar="N", help="minimum requests per step. Default: 20")
    add("--sweep-max-steps", type=int, metavar="N", help="default: 14")
    add("--sweep-attainment-percent", type=float, metavar="P", help="share that must meet --goodput. Default: 95")
    add("--sweep-precision-percent", type=float, metavar="P", help="stop this close to the limit. Default: 10")
