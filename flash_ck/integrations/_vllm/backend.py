"""What the backend tells vLLM that it serves. vLLM refuses the rest as it builds the model."""

from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from flash_ck.integrations._vllm.adapters import FlashCKImpl, FlashCKMetadataBuilder
from flash_ck.integrations._vllm.refusals import FP8_CACHES, refusal
from flash_ck.limits import MAX_HEAD_DIM


class Common(AttentionBackend):
    """What holds with MLA and without."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_CACHES]

    @staticmethod
    def get_name() -> str:
        return "FLASH_CK"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        # The kernels take any, but vLLM may give a layer the least that is declared, and small pages are slow.
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        """AMD's start at 9, and do not tell gfx90a from gfx908. An unknown GPU is refused when kernels are built."""
        return capability.major >= 8


class FlashCKBackend(Common):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[FlashCKImpl]:
        return FlashCKImpl

    @staticmethod
    def get_builder_cls() -> type[FlashCKMetadataBuilder]:
        return FlashCKMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        """If told no, a model takes another backend. So a bad one is refused later, when its kernels are built."""
        return True

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        encoders = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *encoders)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any, **more: Any
    ) -> str | None:
        config = get_current_vllm_config_or_none()
        if config is not None and config.diffusion_config is not None:
            return "flash_ck cannot mix causal and bidirectional requests in one batch, as diffusion models do"
        # This repeats vLLM's own reason for a cache's dtype. Were that the only one, ROCm would give the layers of a
        # TurboQuant or UltraQuant cache to another backend.
        return refusal((head_size,), dtype, kv_cache_dtype)
