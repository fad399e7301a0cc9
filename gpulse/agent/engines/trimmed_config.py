"""Trims a model's config.json to the numbers, booleans and short identifiers that describe its architecture."""

import json
import math
import re
from typing import Any

from gpulse.common.redaction import mask_text
from gpulse.protocol.report import MAX_CONFIG_CHARACTERS

_KEY = re.compile(r"[A-Za-z_]\w{0,63}", re.ASCII)
_UNWANTED_KEY = re.compile(r"(?i)id2label|label2id|auto_map|task_specific_params|(?:^|_)(?:path|dir|file|url)s?$")
_TEXT_KEY = re.compile(r"(?i)token$|key$|secret|password|prompt|template|name$")
_IDENTIFIER = re.compile(r"(?:re:)?[\w.*+$-]{1,64}", re.ASCII)
_LAYER_PATTERN = re.compile(r"[A-Z*-]{1,512}")  # a layer pattern, which has one letter for each layer
_LAYER_LISTS = ("layer_types", "layers_block_type")
_MAX_LAYERS = 512
# Pairs of (maximum depth, maximum list length), tried in order until the JSON fits. A list is never truncated.
_LIMITS = ((6, 256), (6, 16), (3, 16), (2, 4))


def trimmed_config_json(config: dict[str, Any]) -> str | None:
    """Return the trimmed config as compact JSON, or None if nothing is left or it cannot be made small enough."""
    for depth, max_list_length in _LIMITS:
        text = json.dumps(_trim(config, depth, max_list_length), separators=(",", ":"))
        if len(text) <= MAX_CONFIG_CHARACTERS:
            return None if text == "{}" else text
    return None


def _trim(config: dict[str, Any], depth: int, max_list_length: int) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for key, value in config.items():
        if not _KEY.fullmatch(key) or _UNWANTED_KEY.search(key):
            continue
        if isinstance(value, dict):
            if depth > 1 and (inner := _trim(value, depth - 1, max_list_length)):
                kept[key] = inner
        elif isinstance(value, list):
            is_short = len(value) <= (_MAX_LAYERS if key in _LAYER_LISTS else max_list_length)
            if is_short and all(_is_safe_scalar(key, item) for item in value):
                kept[key] = value
        elif _is_safe_scalar(key, value):
            kept[key] = value
    return kept


def _is_safe_scalar(key: str, value: object) -> bool:
    if isinstance(value, str):
        pattern = _LAYER_PATTERN if key.endswith("_pattern") and len(value) > 64 else _IDENTIFIER
        return bool(pattern.fullmatch(value)) and not _TEXT_KEY.search(key) and mask_text(value) == value
    return value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
