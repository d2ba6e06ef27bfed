"""The time until an eager call returns, beside PyTorch's. The work is so small that the GPU's queue never fills."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from flash_ck import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_ck.cli import timing

Call = Callable[[], Any]
Rivals = dict[str, Call]
_bound: Callable[..., Any] = partial  # mypy cannot count the arguments in a list

_TOKENS, _HEADS, _HEAD_DIM = 128, 8, 64
_CACHED_TOKENS = 512


@dataclass(frozen=True)
class _Cases:
    """Each case gives the rivals' calls at one step of a program."""

    device: torch.device

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(*shape, _HEAD_DIM, dtype=torch.bfloat16, device=self.device)

    def _integers(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _qkv(self) -> list[Tensor]:
        return [self._normal(1, _TOKENS, _HEADS) for _ in "qkv"]

    def dense(self, step: int) -> Rivals:
        qkv = self._qkv()
        return {
            "ck": _bound(flash_attn_func, *qkv, causal=True),
            "torch": _bound(sdpa, *_transposed(qkv), is_causal=True),
        }

    def growing_kv(self, step: int) -> Rivals:
        """Laid out as in transformers, where the strides grow too."""
        qkv = [self._normal(1, _HEADS, tokens) for tokens in (1, _CACHED_TOKENS + step, _CACHED_TOKENS + step)]
        return {"ck": _bound(flash_attn_func, *_transposed(qkv)), "torch": _bound(sdpa, *qkv)}

    def varlen(self, step: int) -> Rivals:
        lengths = [_TOKENS + step, *(1 + step * prime % _TOKENS for prime in (7, 13, 29)[: 1 + step % 3])]
        qkv = [self._normal(sum(lengths), _HEADS) for _ in "qkv"]
        cu_seqlens = self._integers(0, *itertools.accumulate(lengths))
        arguments = (*qkv, cu_seqlens, cu_seqlens, max(lengths), max(lengths))
        rivals: Rivals = {"ck": _bound(flash_attn_varlen_func, *arguments, causal=True)}
        if self.device.type == "cuda":  # PyTorch has no varlen op for the CPU
            rivals["torch"] = _bound(torch.ops.aten._flash_attention_forward, *arguments, 0.0, True, False)
        return rivals

    def kvcache(self, step: int, *appended: Tensor) -> Rivals:
        q, k_cache, v_cache = (self._normal(1, tokens, _HEADS) for tokens in (1, _CACHED_TOKENS, _CACHED_TOKENS))
        lengths = self._integers(step % _CACHED_TOKENS)
        decode = _bound(flash_attn_with_kvcache, q, k_cache, v_cache, *appended, cache_seqlens=lengths)
        return self.dense(step) | {"ck": decode}

    def kvcache_append(self, step: int) -> Rivals:
        return self.kvcache(step, self._normal(1, 1, _HEADS), self._normal(1, 1, _HEADS))

    def forward_backward(self, step: int) -> Rivals:
        def train(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> Call:
            leaves = [x.detach().requires_grad_() for x in (q, k, v)]
            return lambda: torch.autograd.grad(attend(*leaves), leaves, dout)

        tensors = [*self._qkv(), self._normal(1, _TOKENS, _HEADS)]
        return {
            "ck": train(_bound(flash_attn_func, causal=True), *tensors),
            "torch": train(_bound(sdpa, is_causal=True), *_transposed(tensors)),
        }

    def mask_mod(self, step: int) -> Rivals:
        document = torch.arange(_TOKENS, dtype=torch.int32, device=self.device) // (16 + step % 32)
        masked = _bound(flash_attn_func, *self._qkv(), mask_mod=lambda b, h, i, j: document[i] == document[j])
        return self.dense(step) | {"ck": masked}


def _transposed(tensors: list[Tensor]) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _timer(calls: Iterator[Call], calls_a_round: int, device: torch.device) -> timing.Timer:
    """No call is made twice, so a length that is new stays new."""

    def timer(span: float) -> float:
        torch.get_device_module(device).synchronize()
        took = []
        for call in itertools.islice(calls, calls_a_round):
            start = time.perf_counter()
            call()
            took.append(time.perf_counter() - start)
        return statistics.median(took)

    return timer


def measure(device: torch.device, tiny: bool) -> Iterator[tuple[str, dict[str, float]]]:
    rounds, calls_a_round = (1, 1) if tiny else (14, 25)
    cases = _Cases(device)
    for title, case in {
        "dense, the same shapes": cases.dense,
        "decode, KV grows by a token": cases.growing_kv,
        "varlen, new lengths": cases.varlen,
        "kvcache, beside dense": cases.kvcache,
        "kvcache append, beside dense": cases.kvcache_append,
        "forward and backward": cases.forward_backward,
        "mask_mod, beside dense": cases.mask_mod,
    }.items():
        steps = [case(step) for step in range((1 + rounds) * calls_a_round)]  # a race warms up for one round
        timers = {name: _timer(iter([step[name] for step in steps]), calls_a_round, device) for name in steps[0]}
        seconds = timing.race(timers, timing.Effort(rounds, rest=0, span=0))
        figures = {f"{name} us": took * 1e6 for name, took in seconds.items()}
        yield title, figures | ({"ratio": seconds["ck"] / seconds["torch"]} if "torch" in seconds else {})
