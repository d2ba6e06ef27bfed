"""MLA. Few queries read the latent cache as it is; for a prefill, vLLM expands it into keys and values."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport

from flash_ck.integrations._vllm import mla_prefill
from flash_ck.integrations._vllm.backend import Common
from flash_ck.integrations._vllm.cache import LatentCache
from flash_ck.integrations._vllm.layer import Layer
from flash_ck.integrations._vllm.refusals import FP8_CACHES, refusal
from flash_ck.integrations._vllm.step import Step
from flash_ck.integrations._vllm.warm_up import Shape, warm_up
from flash_ck.limits import MAX_FORWARD_HEAD_DIM


@dataclass
class Decodes(MLACommonDecodeMetadata):
    """The requests at the front of a step. It is vLLM that reads the base's fields."""

    step: Step


class FlashCKMLAImpl(MLACommonImpl):
    supports_pcp = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.supports_quant_query_input = False  # an fp8 cache is widened, which is the more accurate
        self._kv_view_cache: LatentCache | None = None  # vLLM clears an attribute of this name when it frees the cache
        self._fp8 = current_platform.fp8_dtype() if self.kv_cache_dtype in FP8_CACHES else None
        self._layer = Layer(self.scale)
        mla_prefill.make_default(get_current_vllm_config().attention_config)  # the layer chooses one next

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            descale = None if self._fp8 is None else k_scale
            rotary = k_pe if k_pe.dim() == 3 else k_pe[:, None]
            self._views(kv_cache).store(kv_c_normed[:, None], rotary, slot_mapping.flatten(), descale, descale)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        out, descale = q.new_empty(*q.shape[:2], self.kv_lora_rank), None if self._fp8 is None else layer._k_scale
        self._layer.attend(q, self._views(kv_c_and_k_pe_cache), out, attn_metadata.decode.step, descale, descale)
        return out, None

    def shape(self, dtype: torch.dtype, block_size: int) -> Shape:
        if reason := refusal((self.kv_lora_rank, self.qk_rope_head_dim), dtype, self.kv_cache_dtype):
            raise ValueError(reason)
        return Shape(self.num_heads, 1, self.head_size, self.kv_lora_rank, dtype, self._fp8, block_size, latent=True)

    def _views(self, kv_cache: Tensor) -> LatentCache:
        """An fp8 cache comes as bytes to be written, and as a new view at each step to be read."""
        views = self._kv_view_cache
        if views is None or (views.whole.data_ptr(), views.whole.shape) != (kv_cache.data_ptr(), kv_cache.shape):
            views = self._kv_view_cache = LatentCache(kv_cache, self.kv_lora_rank, self._fp8)
        return views


class FlashCKMLAMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH
    query_len_support: ClassVar[QueryLenSupport] = QueryLenSupport.VARLEN
    # With DeepSeek's dims, expanding a key costs what reading it unexpanded adds for 170 queries.
    reorder_batch_threshold = 128

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers, dtype = vllm_config.compilation_config.static_forward_context, vllm_config.model_config.dtype
        for shape in {layers[name].impl.shape(dtype, kv_cache_spec.block_size) for name in layer_names}:
            warm_up(Layer(1.0), shape, self.reorder_batch_threshold, device)
        if isinstance(self._prefill_backend, mla_prefill.FlashCKPrefill):
            self._prefill_backend.warm_up(dtype, device)

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
    ) -> Decodes:
        lengths = (num_decode_tokens, max_query_len, max_seq_len, query_start_loc_device, seq_lens_device)
        step = Step(*lengths, block_table_tensor, slot_mapping=None, causal=True)
        return Decodes(block_table_tensor, seq_lens_device, dcp_tot_seq_lens_device, step)  # type: ignore[call-arg]


class FlashCKMLABackend(Common, MLACommonBackend):
    @staticmethod
    def get_impl_cls() -> type[FlashCKMLAImpl]:
        return FlashCKMLAImpl

    @staticmethod
    def get_builder_cls() -> type[FlashCKMLAMetadataBuilder]:
        return FlashCKMLAMetadataBuilder

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any, **more: Any
    ) -> str | None:
        return refusal((head_size,), dtype, kv_cache_dtype, MAX_FORWARD_HEAD_DIM)
