"""The requests of one step of the engine."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flash_ck.integrations import _constants


@dataclass
class Step:
    """vLLM's metadata, under the names by which its own layers read, subclass and extend it.

    The tensors are the engine's own buffers, which it refills before it replays a graph. A padding request has no
    queries. The two maxima guide tuning.
    """

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Tensor
    seq_lens: Tensor  # with the new tokens
    block_table: Tensor
    slot_mapping: Tensor | None  # MLA keeps it elsewhere
    causal: bool


def token_by_token(step: Step, block_size: int) -> Step:
    """The same causal step, with each token as a request that decodes. Nothing is read on the host."""
    starts = _constants.arange(step.num_actual_tokens + 1, step.seq_lens.device)
    tokens, ends = starts[:-1], step.query_start_loc[1:]
    requests = torch.searchsorted(ends, tokens, right=True).clamp_(max=len(ends) - 1)
    later_tokens = ends[requests] - 1 - tokens  # negative for the padding after the last request
    lengths = (step.seq_lens[requests] - later_tokens).masked_fill_(later_tokens < 0, 0)
    table = step.block_table[:, : -(-step.max_seq_len // block_size)].index_select(0, requests)
    return replace(step, max_query_len=1, query_start_loc=starts, seq_lens=lengths, block_table=table)
