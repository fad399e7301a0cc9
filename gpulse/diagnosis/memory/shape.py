"""Describes the parts of a model that determine its memory use."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class ShapeError(ValueError):
    """Raised for input that is not a model's config.json. The message says why."""


class AttentionCache(NamedTuple):
    """The keys and values that a layer keeps for each token.

    Tensor parallelism splits the heads, down to one per rank.
    """

    kv_heads: int
    width: int  # elements per head and token, keys and values together
    window: int | None = None
    is_chunked: bool = False  # the window is a fixed chunk, and does not slide
    is_latent: bool = False


class SsmState(NamedTuple):
    """The state that a Mamba or linear-attention layer keeps for each sequence, whatever its length."""

    conv_elements: int
    ssm_elements: int
    ssm_is_float32: bool = False


class Layer(NamedTuple):
    """One layer's cache, and its parameter counts grouped by how they are split between ranks."""

    cache: AttentionCache | SsmState | None
    mixer: int = 0  # parameters of the attention or state-space projections
    kv_projection: int = 0  # split between no more ranks than there are KV heads
    replicated: int = 0  # not split: each tensor-parallel rank has a copy
    mlp: int = 0
    experts: int = 0


class Layers(tuple[Layer, ...]):
    """A model's layers in order. Most are alike, so sizes are worked out once for each distinct layer."""

    @cached_property
    def indexes(self) -> Mapping[Layer, Sequence[int]]:
        """Return the indexes at which each distinct layer occurs, in order."""
        found = defaultdict(list)
        for index, layer in enumerate(self):
            found[layer].append(index)
        return dict(found)

    @cached_property
    def indexes_by_cache(self) -> Mapping[AttentionCache | SsmState, Sequence[int]]:
        """Return the indexes of the layers that keep each kind of cache, in order."""
        found: dict[AttentionCache | SsmState, list[int]] = {}
        for layer, indexes in self.indexes.items():
            if layer.cache:
                found[layer.cache] = sorted([*found.get(layer.cache, ()), *indexes])
        return found


def count_in(stage: range, indexes: Sequence[int]) -> int:
    """Return how many of these sorted layer indexes are in a pipeline stage."""
    return bisect_left(indexes, stage.stop) - bisect_left(indexes, stage.start)


@dataclass(frozen=True)
class Quantization:
    method: str
    bits: float  # bits per parameter, including its share of the scales
    unquantized: frozenset[str] = frozenset()  # left at 16 bits: attention, state, mlp
    has_fp8_kv: bool = False
    is_guess: bool = False


class ModelShape(NamedTuple):
    """A model's layers and dimensions, read from its config.json."""

    layers: Layers
    hidden: int
    heads: int
    vocab: int
    architecture: str | None = None
    mlp_width: int = 0  # of the widest dense layer
    expert_width: int = 0
    experts_per_token: int = 0
    is_tied: bool = False
    is_embedding_everywhere: bool = False  # every pipeline stage loads the embedding table
    rotary_elements: int = 0
    tower: int = 0  # parameters of the vision and audio encoders
    is_multimodal: bool = False
    largest_item_tokens: int = 0  # tokens of the largest image or video, which must fit in one batch
    draft_layers: int = 0  # in the checkpoint, but loaded only for speculative decoding
    max_context: int | None = None
    dtype: str | None = None
    quantization: Quantization | None = None
    file_bytes: int | None = None
    weight_scale: float | None = None  # correction to the layers' size, from the weights that a log reports
    is_placeholder: bool = False  # built from a log's totals, not a config, so it has no real layers to move or split
    uncertainties: Sequence[str] = ()  # reasons why the real KV layout may differ from these layers

    @property
    def has_state(self) -> bool:
        return any(isinstance(cache, SsmState) for cache in self.layers.indexes_by_cache)

    @property
    def has_cache(self) -> bool:
        return bool(self.layers.indexes_by_cache)

    @property
    def is_moe(self) -> bool:
        return any(layer.experts for layer in self.layers.indexes)
