"""One layer's attention, over the cache or, in an encoder, over the step's own tokens."""

from dataclasses import dataclass

from torch import Tensor

from flash_ck.call import Request
from flash_ck.integrations._vllm.cache import Cache
from flash_ck.integrations._vllm.step import Step, token_by_token
from flash_ck.interface import inference
from flash_ck.interface.functions import unified_attention


@dataclass(frozen=True)
class Layer:
    scale: float
    window: int | None = None  # the keys that a query sees on one side, its own included
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    num_splits: int = 0  # 1 is batch invariance

    @property
    def window_size(self) -> tuple[int, int]:
        """A causal call closes the right side."""
        return (-1, -1) if self.window is None else (self.window - 1, self.window - 1)

    def attend(
        self, q: Tensor, cache: Cache, out: Tensor, step: Step, k_descale: Tensor | None, v_descale: Tensor | None
    ) -> None:
        """The cache holds the step's own tokens already."""
        if self.num_splits == 1 and step.causal and step.max_query_len > 1:
            # One split frees a request of its companions, but its tiles still follow its number of queries. Where the
            # scheduler cuts a prompt depends on those companions, so every token takes the tiles of a decode.
            step = token_by_token(step, cache.block_size)
        if (tokens := step.num_actual_tokens) < q.shape[0]:
            q, out = q[:tokens], out[:tokens]
        unified_attention(
            q, cache.k, cache.v, out, step.query_start_loc, step.max_query_len, step.seq_lens, step.max_seq_len,
            self.scale, step.causal, self.window_size, step.block_table, self.softcap, None, k_descale, v_descale,
            alibi_slopes=self.alibi_slopes, sinks=self.sinks, num_splits=self.num_splits,
        )  # fmt: skip

    def encode(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, step: Step) -> None:
        if (tokens := step.num_actual_tokens) < q.shape[0]:
            q, k, v, out = q[:tokens], k[:tokens], v[:tokens], out[:tokens]
        offsets, longest = step.query_start_loc, step.max_query_len
        request = Request(
            "varlen", q, k, v, self.scale, step.causal, self.window_size, self.softcap, self.alibi_slopes,
            cu_seqlens_q=offsets, cu_seqlens_k=offsets, max_seqlen_q=longest, max_seqlen_k=longest, sink=self.sinks,
            num_splits=self.num_splits,
        )  # fmt: skip
        inference.fill(request, out)
