"""MLA's prefills, on keys and values that vLLM has expanded. It chooses a backend for them apart."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend

from flash_ck.interface.functions import flash_attn_varlen_func

_NAME = "FLASH_CK"


def make_default(attention_config: Any) -> None:
    """A backend that the user has named is left alone."""
    if _NAME not in MLAPrefillBackendEnum.__members__:
        register_mla_prefill_backend(_NAME, f"{__name__}.{FlashCKPrefill.__name__}")
    if attention_config.mla_prefill_backend is None:
        attention_config.mla_prefill_backend = MLAPrefillBackendEnum[_NAME]


class FlashCKPrefill(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return _NAME

    def run_prefill_new_tokens(
        self, q: Tensor, k: Tensor, v: Tensor, return_softmax_lse: bool, out: None = None, output_scale: None = None
    ) -> Any:
        offsets, longest = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        return self._attend(q, k, v, offsets, offsets, longest, longest, causal=True, return_lse=return_softmax_lse)

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: None = None) -> Any:
        lengths = (chunk.query_start_loc, chunk.cu_seq_lens, chunk.max_query_len, chunk.max_seq_len)
        return self._attend(q, k, v, *lengths, return_lse=True)

    def warm_up(self, dtype: torch.dtype, device: torch.device) -> None:
        dims = (self.qk_nope_head_dim + self.qk_rope_head_dim, self.v_head_dim)
        q, v = (torch.empty(1, self.num_heads, dim, dtype=dtype, device=device) for dim in dims)
        offsets = torch.zeros(2, dtype=torch.int32, device=device)
        for causal in (False, True):
            self._attend(q, q, v, offsets, offsets, 1, 1, causal=causal)

    def _attend(self, *arguments: Any, **options: Any) -> Any:
        """Prefills have blocks enough without splits, and with one split all lengths share a kernel."""
        options |= {"softmax_scale": self.scale, "num_splits": 1}
        return flash_attn_varlen_func(*arguments, **options)
