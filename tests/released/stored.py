"""What a user of a release may have stored: tuning results, and exported programs."""

import torch

import flash_ck

TUNED_TARGETS = ("gfx942", "sm_90a")
# The flags of `tune`, by what they stand for. One KV head of 100 keys is too few blocks, so its group is split.
TUNED = {
    "causal": {"op": "fwd", "batch": 1, "seqlen": 100, "heads": 1, "kv-heads": 1, "causal": True},
    "GQA forward": {"op": "fwd", "batch": 1, "seqlen": 40, "heads": 4, "kv-heads": 2},
    "GQA backward, split": {"op": "bwd", "batch": 1, "seqlen": 100, "heads": 2, "kv-heads": 1},
    "GQA backward": {"op": "bwd", "batch": 6, "seqlen": 30, "heads": 2, "kv-heads": 1},
    "paged decoding": {
        "op": "fwd",
        "batch": 2,
        "seqlen": 1,
        "seqlen-k": 96,
        "heads": 4,
        "kv-heads": 1,
        "page-size": 16,
    },
}


class Training(torch.nn.Module):
    def forward(self, q, k, v, bias, sink):
        return flash_ck.flash_attn_func(q, k, v, causal=True, bias=bias, learnable_sink=sink, return_lse=True)


class Mods(torch.nn.Module):
    def forward(self, q, k, v, slopes, document):
        def score_mod(score, b, h, i, j):
            return torch.tanh(score / 4) * 4 - slopes[h] * (i - j).abs()

        def mask_mod(b, h, i, j):
            return (document[i] == document[j]) | (j % 7 == 0)

        return (flash_ck.flash_attn_func(q, k, v, score_mod=score_mod, mask_mod=mask_mod),)


class Varlen(torch.nn.Module):
    def forward(self, q, k, v, offsets):
        return (flash_ck.flash_attn_varlen_func(q, k, v, offsets, offsets, 16, 16, window_size=(5, 2), softcap=3.0),)


class Cache(torch.nn.Module):
    def forward(self, q, k_cache, v_cache, k, v, cos, sin, lengths):
        return (flash_ck.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cos, sin, lengths, causal=True),)


class Pages(torch.nn.Module):
    def forward(self, q, k, v, out, offsets, lengths, table):
        return (flash_ck.unified_attention(q, k, v, out, offsets, 4, lengths, 24, None, True, (-1, -1), table),)


class Combine(torch.nn.Module):
    def forward(self, out_partial, lse_partial):
        return flash_ck.flash_attn_combine(out_partial, lse_partial)


def programs():
    """Each module, with inputs."""

    def half(*shape, trained=False):
        return torch.randn(shape).bfloat16().requires_grad_(trained)

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32)

    def qkv(*leading):
        return [half(*leading, 2, 16, trained=True) for _ in range(3)]

    caches, new = ([half(2, tokens, 1, 16) for _ in range(2)] for tokens in (24, 1))
    return {
        "training": (Training(), *qkv(1, 20), half(1, 2, 20, 20, trained=True), half(2, trained=True)),
        "mods": (Mods(), *qkv(1, 20), torch.rand(2), torch.arange(20) // 8),
        "varlen": (Varlen(), *qkv(20), ints(0, 4, 20)),
        "cache": (Cache(), half(2, 1, 2, 16), *caches, *new, half(24, 8), half(24, 8), ints(3, 17)),
        "pages": (
            Pages(),
            *(half(5, 2, 16), half(6, 8, 1, 16), half(6, 8, 1, 16), half(5, 2, 16)),
            *(ints(0, 4, 5), ints(9, 23), ints(4, 0, 2, 5, 1, 3).view(2, 3)),
        ),
        "combine": (Combine(), torch.randn(3, 1, 4, 2, 16), torch.randn(3, 1, 2, 4)),
    }


def outcome(module, inputs):
    """All that a run leaves behind: the results, the gradients, and the inputs, which it may have changed."""
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    results = module(*inputs)
    trained = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(sum(x.float().square().sum() for x in results), trained) if trained else ()
    return [x.detach() for x in (*results, *gradients, *inputs)]
