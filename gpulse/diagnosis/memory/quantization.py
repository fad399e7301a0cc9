"""Works out the bits per parameter from a checkpoint's quantization_config, or from a method's name alone."""

import re

from gpulse.diagnosis.memory.fields import ConfigFields
from gpulse.diagnosis.memory.shape import Quantization

# These methods quantize a 16-bit checkpoint as it loads. The others need a checkpoint that is already quantized.
CONVERTED_ON_LOADING = ("fp8", "bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4", "eetq")
_TYPICAL_GROUP_SIZE = 128
_NVFP4_BITS = 4.5
_MXFP4_BITS = 4.25
_NF4_BITS = 4.127  # NVFP4, MXFP4 and NF4 add an 8-bit scale for every 16, 32 and about 64 values
_TOWER = re.compile(r"vis(?:ion|ual)|audio|mtp|norm|indexer")
_PARTS = {"attention": r"self_attn|\.attn\b", "state": r"linear_attn|mixer\.(?:in|out)_proj", "mlp": r"shared_expert"}


def read_quantization(config: ConfigFields, layer_count: int) -> Quantization | None:
    if not config.values:
        return None
    config = ConfigFields(dict(config.values) | dict(config.part("quantization").values))
    method = config.text("quant_method").lower() or "modelopt"
    bits = _bits(config, method)
    kv = config.text("kv_cache_quant_algo").upper() == "FP8" or config.part("kv_cache_scheme").size("num_bits") == 8
    unquantized = {"attention", "mlp"} if "mxfp4" in method else _unquantized_modules(config, layer_count)
    return Quantization(method, bits or 4.5, frozenset(unquantized), kv and "modelopt" in method, is_guess=bits is None)


def quantization_by_name(method: str) -> Quantization:
    """Return the quantization that a `--quantization` value implies, for a config that specifies none."""
    method = method.lower()
    if re.search(r"fp8|int8|w8|eetq", method):
        return Quantization(method, 8)
    if "mxfp4" in method:
        return Quantization(method, _MXFP4_BITS, frozenset({"attention", "mlp"}))
    if "fp4" in method:
        return Quantization(method, _NVFP4_BITS)
    if "bitsandbytes" in method:
        return Quantization(method, _NF4_BITS)
    return Quantization(
        method, _grouped(4, _TYPICAL_GROUP_SIZE), is_guess=not re.search(r"awq|gptq|auto.?round|int4", method)
    )


def _grouped(bits: int, group: int) -> float:
    """Return the bits per parameter, including each group's 16-bit scale and zero point."""
    return bits + ((16 + bits) / group if group else 0)


def _bits(config: ConfigFields, method: str) -> float | None:
    algorithm = config.text("quant_algo").lower()
    if "bitsandbytes" in method:
        return 8 if config.has("load_in_8bit") else _NF4_BITS if config.has("bnb_4bit_use_double_quant") else 4.5
    if "mixed" in algorithm:
        return None
    if re.search(r"fp4|fp8", method + algorithm):
        return quantization_by_name(algorithm or method).bits
    groups = config.part("config_groups")
    schemes = {
        (weights.size("num_bits"), weights.size("group_size"), weights.text("type"))
        for name in groups.values
        if (weights := groups.part(name).part("weights")).size("num_bits")
    }
    if len(schemes) == 1:
        bits, group, kind = schemes.pop()
        return bits + ((8 if kind == "float" else 16) / group if group else 0)
    bits = config.size("bits", "w_bit")
    return _grouped(bits, config.size("group_size", "q_group_size")) if 0 < bits <= 16 else None


def _unquantized_modules(config: ConfigFields, layer_count: int) -> set[str]:
    """Return the kinds of module that the config excludes from quantization.

    A kind counts if a pattern names it, or if it is listed for at least a fifth of the layers.
    """
    listed = config.items("modules_to_not_convert", "ignore", "exclude_modules", "llm_int8_skip_modules")
    names = [name[:200] for name in listed[:20_000] if isinstance(name, str) and not _TOWER.search(name[:200])]
    unquantized = set()
    for part, pattern in _PARTS.items():
        # Ignore a module's small gates and convolutions, which often stay unquantized when its projections are
        # quantized.
        matching = [n for n in names if re.search(pattern, n) and not re.search(r"_(?:gate|a|b|ba)\$?$|conv1d", n)]
        layers = {match[0] if (match := re.search(r"\.\d+\.", name)) else "all" for name in matching}
        if "all" in layers or len(layers) >= max(1, layer_count // 5):
            unquantized.add(part)
    return unquantized
