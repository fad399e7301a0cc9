"""Removes keys, tokens and prompts from logs and launch settings.

Logs are written by whoever sends a request, so every pattern here runs in linear time: each either has a bounded
length or consumes all that it scans.
"""

import json
import re

from gpulse.diagnosis.engine_flags import ENGINE_FLAG_NAMES, TGI_VARIABLES
from gpulse.diagnosis.launch import CHECKED_FLAGS, Launch

REMOVED = "[removed]"

# A prompt can hold any quote or bracket, so its end cannot be found. The rest of its line goes with it.
_PROMPT = re.compile(
    r"""(
        (?: (?<!per_)prompts? | prompt_text | prompt_embeds | token_ids | input_ids | messages | conversation
          | \b(?:content|text|inputs?|outputs?|query|documents|instructions) )
        \\?["']? [ ]?[:=][ ]? (?=\\?["'\[({])
      | \binput_value=
      | \b(?:Received[ ]request|Generated[ ]response)[ ][^\s:]{1,200}+:?[ ]
      | \b(?:JSON|[Rr]equest)[ ]body:[ ]
      | \bDumping[ ]scheduler[ ]output[a-z ]{0,40}:[ ]
      | \bSchedulerOutput(?=\()
    ).+""",
    re.VERBOSE,
)
_QUOTED = r"""\\"[^"\n]*+"? | "(?:\\.|[^"\n])*+"? | '(?:\\.|[^'\n])*+'?"""
_HEADER = re.compile(r"""(?i)((?:authorization|cookie)\\?["']?[ ]?[:=][ ]?).+""")
_ASSIGNED = re.compile(
    rf"""(
        (?: api[-_]?keys? | [-_]key | \bkey(?==) | secrets? | password | passwd | passphrase | credentials? | token
          | [-_](?:pass|pwd?|auth) | signature | \bsig(?==) )
        \\?["']? [ ]{{0,8}}[:=][ ]{{0,8}}
    )( \[removed\] | \[(?:{_QUOTED}|[^\]\n])*+\]? | {_QUOTED} | \S+ )""",
    re.VERBOSE | re.IGNORECASE,
)
_NOT_A_SECRET = re.compile(r"(?:None|True|False|null|true|false)(?:[,;)}\]].*)?")
_FIGURE = re.compile(r"\d[\d,.]{0,10}[a-zA-Z]{0,3}[,;.)]?")
# Every word up to the next flag, since --api-key takes several. Also in the form of a Python list of arguments.
_FLAG_VALUES = re.compile(
    r"""(--(?:[\w-]{0,40}(?:key|token|secret|password)|api[-_]ke?|hf[-_]t[oke]{0,3})["']?,?[ ])"""
    r"""[ ]*+(?!["']?--)\S+(?:[ ]++(?!["']?-)\S+)*"""
)
_BEARER = re.compile(r"(?i)(\bbearer[ ]{1,8})[\w.~+/=-]+")
_KNOWN_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{16,}|(?:sk|nvapi|xox[abps]|glpat)-[\w-]{8,}|(?:rpa|gh[opsu]|github_pat)_\w{16,}"
    r"|gpulse_[\w-]{20,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w.-]{20,})"
)
_QUERY = re.compile(r"""\?(?=[\w.%\[\]-]{1,80}=)[^\s"'<>]+""")
_USER_AND_PASSWORD = re.compile(r"""((?<![\w-])(?:-u|--(?:proxy-)?user)["']?,?[ =]?["']?)[^\s:"']{0,200}+:\S+""")
_URL = re.compile(r"""://[^\s"'<>]+""")
_HOST_AND_PATH = re.compile(r"(?:[^:@/]*+|\[[^\]]*+\])(?::\d+)?/")

_KEPT_FLAGS = frozenset(
    {
        # A launch is checked again when it is read back, so no checked value may be replaced.
        *CHECKED_FLAGS,
        *(ENGINE_FLAG_NAMES[engine].get(flag, flag) for engine in ("sglang", "tgi") for flag in CHECKED_FLAGS),
        "attention-backend",
        "attention-config",
        "compilation-config",
        "config",
        "convert",
        "cuda-graph-bs",
        "cuda-graphs",
        "cudagraph-capture-sizes",
        "data-parallel-backend",
        "device",
        "device-ids",
        "distributed-executor-backend",
        "host",
        "kv-cache-dtype-skip-layers",
        "kv-offloading-backend",
        "limit-mm-per-prompt",
        "load-format",
        "lora-dtype",
        "mamba-cache-dtype",
        "mamba-cache-mode",
        "mamba-ssm-cache-dtype",
        "mamba-ssm-dtype",
        "mm-encoder-tp-mode",
        "model-impl",
        "offload-backend",
        "performance-mode",
        "quantization",
        "quantize",
        "reasoning-parser",
        "revision",
        "root-path",
        "runner",
        "scheduling-policy",
        "served-model-name",
        "spec-method",
        "spec-model",
        "speculative-algorithm",
        "speculative-config",
        "speculative-draft-model-path",
        "speculative-model",
        "task",
        "tokenizer",
        "tokenizer-mode",
        "tokenizer-path",
        "tool-call-parser",
        "torchao-config",
        "uds",
    }
)
KEPT_VARIABLES = frozenset(
    {
        "CUDA_DEVICE_ORDER",
        "CUDA_VISIBLE_DEVICES",
        "NVIDIA_VISIBLE_DEVICES",
        "PYTORCH_ALLOC_CONF",
        "PYTORCH_CUDA_ALLOC_CONF",
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN",
        "SGLANG_PP_LAYER_PARTITION",
        "TGI_WIGGLE_ROOM",
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
        "VLLM_ATTENTION_BACKEND",
        "VLLM_CPU_KVCACHE_SPACE",
        "VLLM_ENGINE_READY_TIMEOUT_S",
        "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS",
        "VLLM_MLA_DISABLE",
        "VLLM_PP_LAYER_PARTITION",
        "VLLM_TARGET_DEVICE",
        "VLLM_USE_V1",
        "VLLM_USE_V2_MODEL_RUNNER",
    }
)
_OVERRIDES = ("hf-overrides", "json-model-override-args")
_WORDS_IN_OVERRIDES = frozenset(
    {"architectures", "dtype", "layer_types", "model_type", "quant_method", "rope_type", "torch_dtype", "type"}
)
_SECRET_FLAG = re.compile(r"(?i)(?:keys?|token|secrets?|password|passwd|credentials?|auth|headers?)(?![a-z])")
_PLAIN_VALUE = re.compile(r"(?i)true|false|-?(?:\d{1,15}(?:\.\d{0,20})?|\.\d{1,20})(?:e-?\d{1,2}|[kmgt])?")


def mask_text(text: str) -> str:
    """The same lines, with each secret and prompt replaced by `[removed]`."""
    text = _PROMPT.sub(rf"\1{REMOVED}", text)
    text = _HEADER.sub(rf"\1{REMOVED}", text)
    text = _URL.sub(_mask_url, text)
    text = _QUERY.sub(f"?{REMOVED}", text)
    text = _USER_AND_PASSWORD.sub(rf"\1{REMOVED}", text)
    text = _BEARER.sub(rf"\1{REMOVED}", text)
    text = _FLAG_VALUES.sub(rf"\1{REMOVED}", text)
    text = _ASSIGNED.sub(_mask_assigned, text)
    return _KNOWN_SHAPES.sub(REMOVED, text)


def safe_launch(launch: Launch) -> Launch:
    """Every flag keeps its name, so its presence can be judged. Only values known to be harmless are kept."""
    kept = KEPT_VARIABLES.union(TGI_VARIABLES if launch.engine == "tgi" else ())
    return Launch(
        model=mask_text(launch.model) if launch.model else launch.model,
        flags={mask_text(name): _safe_value(name, value) for name, value in launch.flags.items()},
        environment={name: mask_text(value) for name, value in launch.environment.items() if name in kept},
        engine=launch.engine,
    )


def _safe_value(flag: str, value: str) -> str:
    if _SECRET_FLAG.search(flag):
        return REMOVED
    head = flag.partition(".")[0]
    if head in _KEPT_FLAGS or (head in _OVERRIDES and _is_model_shape(flag.rpartition(".")[2], value)):
        return mask_text(value)
    return value if _PLAIN_VALUE.fullmatch(value) else REMOVED


def _is_model_shape(key: str, text: str) -> bool:
    """Whether overrides of a model's config hold only numbers, and words where a config is known to have them."""
    try:
        waiting = [(key, json.loads(text))]
    except (ValueError, RecursionError):
        waiting = [(key, text)]
    while waiting:
        key, value = waiting.pop()
        if mask_text(key) != key or (_SECRET_FLAG.search(key) and not key.endswith("_token_id")):
            return False
        if isinstance(value, str) and not (key in _WORDS_IN_OVERRIDES and re.fullmatch(r"[\w-]{1,80}", value)):
            return False
        if isinstance(value, dict):
            waiting += value.items()
        elif isinstance(value, list):
            waiting += [("" if len(key) > 80 else key, entry) for entry in value]
    return True


def _mask_assigned(match: re.Match[str]) -> str:
    name, value = match.groups()
    before = match.string[max(0, match.start() - 4) : match.start()]
    is_figure = before.endswith((" ", "/", "per_")) and name.lower().startswith("token:") and _FIGURE.fullmatch(value)
    return match[0] if is_figure or _NOT_A_SECRET.fullmatch(value) else name + REMOVED


def _mask_url(match: re.Match[str]) -> str:
    rest = match[0].removeprefix("://")
    # A password may hold a raw / or @, so the last @ counts unless a plain host and a path come before it.
    if "@" in rest and not _HOST_AND_PATH.match(rest):
        rest = f"{REMOVED}@{rest.rpartition('@')[2]}"
    address, mark, _ = rest.partition("?")
    # Of several addresses joined by commas, a later one may be the one with a password.
    first, joint, others = address.partition("://")
    if "@" in others:
        others = f"{REMOVED}@{others.rpartition('@')[2]}"
    return f"://{first}{joint}{others}{mark and '?' + REMOVED}"
