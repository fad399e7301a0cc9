"""What a model's weights take on one rank, and on disk."""

from dataclasses import dataclass, replace

from gpulse.common.sizes import GIB
from gpulse.diagnosis.memory.estimate import Estimate
from gpulse.diagnosis.memory.quantization import CONVERTED_ON_LOADING
from gpulse.diagnosis.memory.settings import ResolvedSettings
from gpulse.diagnosis.memory.shape import AttentionCache, Layer, ModelShape, Quantization, SsmState

# Where the files say nothing: the towers of today's models hold 0.3 to 0.7 billion parameters.
_TYPICAL_TOWER_PARAMETERS = 500_000_000
_FILES_AGREE, _SURELY_QUANTIZED = 0.02, 0.8
_MXFP4_TILE = 256  # its kernels pad the hidden size to a multiple of this


@dataclass(frozen=True)
class RankWeights:
    layers: float
    embeddings: float  # with the output head and the rotary tables
    tower: float
    spread: float

    @property
    def span(self) -> Estimate:
        total = self.layers + self.embeddings + self.tower
        # Loading adds buffers and rounding more often than it saves any.
        return Estimate(total - self.spread / 2, total, total + self.spread)


def rank_weights(shape: ModelShape, settings: ResolvedSettings, pipeline_rank: int) -> RankWeights:
    parallel, quantization, plain = settings.parallel, settings.quantization, settings.weight_bytes
    sizes = _Sizes(plain, quantization)
    padding = 1.0
    if quantization and "mxfp4" in quantization.method and shape.hidden:
        padding = -(-shape.hidden // _MXFP4_TILE) * _MXFP4_TILE / shape.hidden
    # Experts are spread over the data-parallel ranks too, with expert parallelism or without.
    expert_share = padding / (parallel.tensor * (parallel.data if settings.engine == "vllm" else 1))
    stage = [shape.layers[index] for index in settings.stage(pipeline_rank)]
    layers = sum(sizes.of(layer, parallel.tensor, expert_share) for layer in stage)
    layers *= shape.weight_scale or _scale_to_files(shape, settings)

    is_first, is_last = pipeline_rank == 0, pipeline_rank == parallel.pipeline - 1
    has_embedding = is_first or shape.is_embedding_everywhere or (is_last and shape.is_tied)
    tables = has_embedding + (is_last and not shape.is_tied and shape.has_cache)
    embeddings = plain * (tables * shape.vocab * shape.hidden / parallel.tensor + shape.rotary_elements)
    tower = 0 if settings.text_only else plain * _tower(shape) / parallel.tensor

    if shape.weight_scale:
        share = 0.002
    elif not shape.file_bytes and (shape.doubts or (quantization and quantization.is_guess)):
        share = 0.25
    else:
        share = 0.025 if quantization else 0.004
    spread = share * layers + 0.02 * GIB + (0.2 if shape.tower or shape.weight_scale else 1) * tower
    offloaded = min(layers, (settings.launch.number("cpu-offload-gb") or 0) * GIB)
    return RankWeights(layers - max(0, offloaded), embeddings, tower, spread)


def disk_bytes(shape: ModelShape, settings: ResolvedSettings) -> int | None:
    if shape.file_bytes or not shape.layers or shape.is_placeholder:
        return shape.file_bytes
    converts = settings.quantization and settings.quantization.method in CONVERTED_ON_LOADING
    layers, rest = _stored(shape, shape.quantization or (None if converts else settings.quantization))
    return round(layers * (shape.weight_scale or 1) + rest)


@dataclass(frozen=True)
class _Sizes:
    plain: int
    quantization: Quantization | None

    def each(self, part: str) -> float:
        return (
            self.quantization.bits / 8
            if self.quantization and part not in self.quantization.unquantized
            else self.plain
        )

    def of(self, layer: Layer, tensor: int = 1, expert_share: float = 1) -> float:
        kv_split = min(tensor, layer.cache.kv_heads) if isinstance(layer.cache, AttentionCache) else tensor
        mixer = layer.mixer / tensor + layer.kv_projection / kv_split + layer.replicated
        return (
            mixer * self.each("state" if isinstance(layer.cache, SsmState) else "attention")
            + layer.mlp / tensor * self.each("mlp")
            + layer.experts * expert_share * self.each("experts")
        )


def _tower(shape: ModelShape) -> int:
    return shape.tower or _TYPICAL_TOWER_PARAMETERS * shape.is_multimodal


def _stored(shape: ModelShape, quantization: Quantization | None) -> tuple[float, float]:
    """The checkpoint's layers, and all else in it."""
    sizes = _Sizes(4 if shape.dtype == "float32" else 2, quantization)
    layers = sum(sizes.of(layer) for layer in [*shape.layers, *list(shape.layers[-1:]) * min(shape.draft_layers, 8)])
    tables = 1 if shape.is_tied or not shape.has_cache else 2
    return layers, sizes.plain * (tables * shape.vocab * shape.hidden + _tower(shape))


def _scale_to_files(shape: ModelShape, settings: ResolvedSettings) -> float:
    """Files know better than the config what was quantized, or what an unfamiliar layer holds."""
    is_guess = settings.quantization and settings.quantization.is_guess
    if not (shape.file_bytes and shape.layers):
        return 1
    if not (shape.quantization or shape.doubts or is_guess):
        # Larger files only hold more bits or more copies than are loaded. Much smaller ones are quantized after all.
        layers, rest = _stored(replace(shape, dtype=None), None)
        is_smaller = shape.file_bytes < _SURELY_QUANTIZED * (layers + rest) and not settings.quantization
        return max(0.05, (shape.file_bytes - rest) / layers) if is_smaller else 1
    layers, rest = _stored(shape, settings.quantization if is_guess else shape.quantization)
    # Some checkpoints store a tied head all the same.
    for expected in (layers + rest, layers + rest + 2 * shape.vocab * shape.hidden * shape.is_tied):
        if abs(shape.file_bytes / expected - 1) < _FILES_AGREE:
            return 1
    return max(0.05, (shape.file_bytes - rest) / layers) if layers else 1
