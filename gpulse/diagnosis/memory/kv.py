"""Models how vLLM lays out its KV cache: layers form groups, which draw equal-sized blocks from one pool."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from gpulse.diagnosis.memory.settings import ResolvedSettings
from gpulse.diagnosis.memory.shape import AttentionCache, ModelShape, SsmState, count_in

_FP8_DS_MLA_BYTES = 656


@dataclass(frozen=True)
class KvCacheGroup:
    cache: AttentionCache | SsmState
    block_tokens: int
    pages: Sequence[tuple[int, Sequence[int]]]  # the bytes of one block in a layer, and the indexes of such layers

    def block_bytes(self, stage: range) -> int:
        return sum(page * count_in(stage, indexes) for page, indexes in self.pages)


@dataclass(frozen=True)
class KvCacheLayout:
    groups: Sequence[KvCacheGroup]
    settings: ResolvedSettings

    @property
    def is_hybrid(self) -> bool:
        return len(self.groups) > 1

    @property
    def has_windows(self) -> bool:
        return any(isinstance(group.cache, AttentionCache) and group.cache.window for group in self.groups)

    def block_bytes(self, pipeline_rank: int) -> int:
        """Return a block's size on a pipeline rank. A block must fit the group with the most layers on that rank."""
        stage = self.settings.stage(pipeline_rank)
        return max((group.block_bytes(stage) for group in self.groups), default=0)

    def blocks_for(self, length: int) -> int:
        """Return the blocks that one request of this length needs."""
        return sum(self._blocks_of(group, length) for group in self.groups)

    def longest(self, blocks: int, limit: int) -> int:
        """Return the longest request, up to `limit` tokens, that fits in these blocks."""
        if self.blocks_for(limit) <= blocks:
            return limit
        return bisect_right(range(1, limit + 1), blocks, key=self.blocks_for)

    def tokens(self, blocks: int, length: int) -> int:
        """Return the KV cache's size in tokens, as this vLLM version logs it for this context length."""
        return int(blocks * self.tokens_per_block(length) + 1e-6)

    def tokens_per_block(self, length: int) -> float:
        if not self.groups:
            return 0
        if self.settings.version >= (0, 21, 0) and length:
            return length / self.blocks_for(length)
        return min(group.block_tokens for group in self.groups) / len(self.groups)

    def _blocks_of(self, group: KvCacheGroup, length: int) -> int:
        cache, settings = group.cache, self.settings
        if isinstance(cache, SsmState):
            return 2 if _caches_prefixes(settings) else 1
        if cache.window is None:
            return ceil(length / group.block_tokens)
        # A windowed layer stores the window's tokens and those of the batches in flight. A sliding window needs one
        # more block, because it can start partway through a block.
        slides = not cache.is_chunked
        return ceil(min(cache.window - slides + settings.in_flight_tokens, length) / group.block_tokens) + slides


def build_kv_layout(shape: ModelShape, settings: ResolvedSettings) -> KvCacheLayout:
    kinds = shape.layers.indexes_by_cache
    sizes = {kind: _bytes(kind, settings) for kind in kinds}
    attention = [kind for kind in kinds if isinstance(kind, AttentionCache)]
    spread = max(1, settings.launch.count("decode-context-parallel-size") or 1)
    block = settings.block_tokens
    if not kinds:
        return KvCacheLayout([], settings)
    if len(attention) == len(kinds) and (not _has_groups(settings) or not any(kind.window for kind in attention)):
        pages = [(sizes[kind] * block, indexes) for kind, indexes in kinds.items()]
        return KvCacheLayout([KvCacheGroup(attention[0]._replace(window=None), block * spread, pages)], settings)

    # All groups share one page size. A group that needs fewer bytes per token fits more tokens in a page, and the page
    # is enlarged until it holds one sequence's state-space state.
    widest = max((sizes[kind] for kind in attention), default=1)
    state = max((size for kind, size in sizes.items() if isinstance(kind, SsmState)), default=0)
    block *= max(1, ceil(state / (block * widest)))
    counts = [len(layers) for layers in kinds.values()]
    slack = 1.5 if settings.version >= (0, 18, 0) else 1.25 if settings.version >= (0, 12, 0) else 1
    group_size = max(counts) if max(counts) < slack * min(counts) else min(counts)
    groups = []
    for kind, layers in kinds.items():
        tokens = block * spread * (widest // sizes[kind] if isinstance(kind, AttentionCache) else 1)
        count = ceil(len(layers) / group_size)
        groups += [KvCacheGroup(kind, tokens, [(block * widest, layers[n::count])]) for n in range(count)]
    return KvCacheLayout(groups, settings)


def _bytes(cache: AttentionCache | SsmState, settings: ResolvedSettings) -> int:
    """Return the bytes on one rank for one token of an attention layer, or one sequence of a state-space layer."""
    tensor, plain = settings.parallel.tensor, settings.weight_bytes
    if isinstance(cache, SsmState):
        asked = settings.launch.value("mamba-ssm-cache-dtype") or "auto"
        is_float32 = cache.ssm_is_float32 if asked == "auto" else asked == "float32"
        return (cache.conv_elements * plain + cache.ssm_elements * (4 if is_float32 else plain)) // tensor
    if cache.is_latent and settings.kv_dtype == "fp8_ds_mla":
        return _FP8_DS_MLA_BYTES
    return max(1, max(1, cache.kv_heads // tensor) * cache.width * settings.kv_bytes)


def _has_groups(settings: ResolvedSettings) -> bool:
    """Return whether the hybrid KV cache manager is on. Without it, a sliding-window layer stores every token."""
    launch = settings.launch
    is_off = launch.switch("disable-hybrid-kv-cache-manager") or launch.switch("disable-sliding-window")
    return settings.engine == "vllm" and not settings.is_v0 and settings.version >= (0, 9, 1) and not is_off


def _caches_prefixes(settings: ResolvedSettings) -> bool:
    asked = settings.launch.switch("enable-prefix-caching")
    return settings.version >= (0, 26, 0) if asked is None else asked
