"""The two objects that vLLM makes of a backend: one for each layer, and one that describes each step to them."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from flash_ck.integrations._vllm.cache import Cache
from flash_ck.integrations._vllm.layer import Layer
from flash_ck.integrations._vllm.refusals import FP8_CACHES, refusal
from flash_ck.integrations._vllm.step import Step
from flash_ck.integrations._vllm.warm_up import Shape, warm_up


class FlashCKImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        # vLLM reads these from any backend's layers.
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.sinks, self.kv_cache_dtype = float(scale), sinks, kv_cache_dtype
        # vLLM clears an attribute of this name when it frees the cache.
        self._kv_view_cache: Cache | None = None

        self._is_encoder = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._fp8 = current_platform.fp8_dtype() if kv_cache_dtype in FP8_CACHES and not self._is_encoder else None
        # A model is built with its device as the default one.
        slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        num_splits = 1 if envs.VLLM_BATCH_INVARIANT else 0
        self._layer = Layer(self.scale, sliding_window, logits_soft_cap or 0.0, slopes, sinks, num_splits)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self._is_encoder and kv_cache.numel():
            self._views(kv_cache).store(key, value, slot_mapping, *self._descales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("flash_ck does not quantise attention's output")
        if attn_metadata is None:  # vLLM is measuring the model's memory
            output.zero_()
        elif self._is_encoder:
            self._layer.encode(query, key, value, output, attn_metadata)
        else:
            self._layer.attend(query, self._views(kv_cache), output, attn_metadata, *self._descales(layer))
        return output

    def prepare(self, layer: Any, block_size: int, most_queries: int, device: torch.device, done: set[Any]) -> None:
        """Builds the kernels of `layer`, unless it is of a kind that is in `done`."""
        # A model that names its own backend has not been through vLLM's validation, which never sees V's head dim.
        if reason := refusal((self.head_size, layer.head_size_v), layer.dtype, self.kv_cache_dtype):
            raise ValueError(reason)
        pages = None if self._is_encoder else block_size
        shape = Shape(
            self.num_heads, self.num_kv_heads, self.head_size, layer.head_size_v, layer.dtype, self._fp8, pages
        )
        own = self._layer
        kind = (shape, own.softcap > 0, own.alibi_slopes is None, None if own.sinks is None else own.sinks.dtype)
        if kind not in done:
            done.add(kind)
            warm_up(own, shape, most_queries, device)

    def _views(self, kv_cache: Tensor) -> Cache:
        if self._kv_view_cache is None or self._kv_view_cache.whole is not kv_cache:
            self._kv_view_cache = Cache(kv_cache, self.head_size, self._fp8)
        return self._kv_view_cache

    def _descales(self, layer: Any) -> tuple[Tensor | None, Tensor | None]:
        """A checkpoint may bring scales though its cache is in 16 bits, and then they do not apply."""
        return (None, None) if self._fp8 is None else (layer._k_scale, layer._v_scale)


class FlashCKMetadataBuilder(AttentionMetadataBuilder):
    # The kernels find lengths, offsets and pages on the device, so one graph serves any batch of its size.
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        """It is the first to know the block size, and is made before any graph is captured."""
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        most_queries = vllm_config.scheduler_config.max_num_batched_tokens
        done: set[Any] = set()
        for layer in map(layers.get, layer_names):
            if isinstance(impl := getattr(layer, "impl", None), FlashCKImpl):
                impl.prepare(layer, kv_cache_spec.block_size, most_queries, device, done)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        batch = common_attn_metadata
        if isinstance(batch.causal, Tensor):
            raise NotImplementedError("flash_ck cannot mix causal and bidirectional requests in one batch")
        requests = batch.num_reqs  # an encoder's offsets come as the whole buffer
        return Step(
            num_actual_tokens=batch.num_actual_tokens,
            max_query_len=batch.max_query_len,
            max_seq_len=batch.max_seq_len,
            query_start_loc=batch.query_start_loc[: requests + 1],
            seq_lens=batch.seq_lens[:requests],
            block_table=batch.block_table_tensor[:requests],
            slot_mapping=batch.slot_mapping,
            causal=batch.causal,
        )

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A step holds nothing that is derived from the buffers that a drafter advances."""
