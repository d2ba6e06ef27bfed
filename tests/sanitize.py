"""Small calls that reach every kernel, for compute-sanitizer. From the repository's root:

    pytest tests/test_sanitize.py -n 16     # fills the kernel cache, as a plain run of this script does more slowly
    export PYTORCH_NO_CUDA_MEMORY_CACHING=1
    compute-sanitizer --tool memcheck --error-exitcode 1 python -m tests.sanitize
    compute-sanitizer --tool racecheck --error-exitcode 1 python -m tests.sanitize --pipeline portable

Racecheck is for the portable pipeline alone. On Hopper it reports hazards, probably because one lane arrives at a
barrier for its whole wave.

Each tensor and each workspace is an allocation of its own, with no slack to hide an overrun. Inputs are made on
the host, so the GPU runs little but our kernels. Whether the results are right is for the other tests to say.
"""

import argparse
import os
import time
from functools import partial
from unittest import mock

import torch
from torch.nn.attention.flex_attention import BlockMask

import flash_ck
from flash_ck.integrations import flash_mla
from flash_ck.ops import bounds
from tests.support.workspaces import separate_workspaces

HEADS, KV_HEADS = 4, 2
BIG = 2**31 - 1


class Calls:
    """Every length leaves a ragged last tile, at the very end of its tensor."""

    def __init__(self, device, fp8=torch.float8_e4m3fn):
        self.device, self.fp8 = device, fp8

    def randn(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape).to(dtype).to(self.device)

    def index(self, values):
        return torch.tensor(values, dtype=torch.int32).to(self.device)

    def indices(self, options):
        return {name: self.index(value) if isinstance(value, list) else value for name, value in options.items()}

    def train(self, function, q, k, v, *lengths, with_tangents=False, **options):
        if with_tangents:
            attend = partial(function, return_lse=True, **self.indices(options))
            tangents = tuple(self.randn(*x.shape, dtype=x.dtype) for x in (q, k, v))
            (out, _), (dout, dlse) = torch.func.jvp(lambda *qkv: attend(*qkv, *lengths), (q, k, v), tangents)
            return out, dout, dlse
        leaves = [x.requires_grad_() for x in (q, k, v, *map(options.get, ("bias", "learnable_sink"))) if x is not None]
        out, lse, *_ = function(q, k, v, *lengths, return_lse=True, **self.indices(options))
        received = (self.randn(*out.shape, dtype=out.dtype), self.randn(*lse.shape, dtype=torch.float32))
        return out, *torch.autograd.grad((out, lse), leaves, received)

    def dense(self, queries=141, keys=203, kv_heads=KV_HEADS, d=64, dv=None, dtype=torch.bfloat16, batch=2, **options):
        shapes = ((queries, HEADS, d), (keys, kv_heads, d), (keys, kv_heads, dv or d))
        return self.train(flash_ck.flash_attn_func, *(self.randn(batch, *x, dtype=dtype) for x in shapes), **options)

    def shared_bias(self, keys):
        return self.dense(49, keys, batch=self.enough(8, 512), d=32, bias=self.randn(HEADS, 49, keys))

    def side_by_side(self, unordered=False):
        """A backward pass that is long enough for Hopper's three kernels to overlap."""
        batch = self.enough(6, 96)
        offsets = torch.arange(batch + 1) * 299
        lengths = [self.index((offsets[torch.randperm(batch + 1)] if unordered else offsets).tolist()) for _ in "qk"]
        qkv = (self.randn(batch * 299, HEADS, 64) for _ in "qkv")
        return self.train(flash_ck.flash_attn_varlen_func, *qkv, *lengths, 299, 299)

    def like_lengths(self):
        """A kernel for splits that turns out to have one."""
        batch = self.enough(3, 66)
        q, k, v = self.randn(batch, 1, HEADS, 64), *(self.randn(batch, 2400, KV_HEADS, 64) for _ in "kv")
        return (flash_ck.flash_attn_with_kvcache(q, k, v, cache_seqlens=self.index([2399] * batch)),)

    def enough(self, simulated, on_a_gpu):
        return simulated if self.device == "cpu" else on_a_gpu

    def wide_fp32(self):
        return (flash_ck.flash_attn_func(*(self.randn(1, n, 1, 512, dtype=torch.float32) for n in (75, 37, 37))),)

    def varlen(self, cu_seqlens_q=(0, 0, 3, 140, 211), cu_seqlens_k=(0, 5, 5, 135, 301), hint=166, **options):
        q, k, v = self.randn(211, HEADS, 64), self.randn(301, KV_HEADS, 64), self.randn(301, KV_HEADS, 64)
        lengths = (self.index(cu_seqlens_q), self.index(cu_seqlens_k), 137, hint)
        return self.train(flash_ck.flash_attn_varlen_func, q, k, v, *lengths, causal=True, **options)

    def biased(self, rows, keys, **options):
        mask = (torch.rand(141, keys) < 0.8).to(self.device)
        extras = {"alibi_slopes": self.randn(HEADS, dtype=torch.float32), "learnable_sink": self.randn(HEADS)}
        return self.dense(keys=keys, bias=self.randn(*rows, keys), attn_mask=mask, softcap=5.0, **extras, **options)

    def blocks(self, counts=(2, 1, 3), indices=((0, 3, 9), (2, 9, 9), (1, 2, 3)), **options):
        """A learned table under a BlockMask, long enough to walk by lists."""
        lists = [self.index([[each]]) for each in (counts, indices)] * 2
        mask = BlockMask((300, 400), *lists, *lists, (128, 128), lambda b, h, i, j: (i + j) % 7 > 0)
        mask.full_kv_num_blocks = mask.full_kv_indices = None
        table = self.randn(HEADS, 50).requires_grad_(not options)
        return self.dense(300, 400, block_mask=mask, score_mod=lambda x, b, h, i, j: x + table[h, i - j], **options)

    def all_fp8(self):
        q, k, v = (self.randn(2, *shape, 128, dtype=self.fp8) for shape in [(141, HEADS), *[(203, KV_HEADS)] * 2])
        return (flash_ck.flash_attn_func(q, k, v, causal=True, k_descale=self.randn(2, KV_HEADS, dtype=torch.float32)),)

    def column_major(self):
        v = self.randn(2, KV_HEADS, 64, 203).permute(0, 3, 1, 2)
        return (flash_ck.flash_attn_func(self.randn(2, 141, HEADS, 64), self.randn(2, 203, KV_HEADS, 64), v),)

    def step(self, slots=(2, 203), fp8=False, cache_seqlens=(7, 200), dtype=torch.bfloat16, **options):
        """Appends three tokens, with rotary, and attends."""
        caches = [self.randn(*slots, KV_HEADS, 64, dtype=self.fp8 if fp8 else torch.bfloat16) for _ in "kv"]
        q, k, v = (self.randn(2, 3, heads, 64, dtype=dtype) for heads in (HEADS, KV_HEADS, KV_HEADS))
        rotary = (self.randn(203, 16, dtype=dtype) for _ in "cs")
        options = self.indices({"cache_seqlens": list(cache_seqlens), "causal": True, "num_splits": 3, **options})
        return (flash_ck.flash_attn_with_kvcache(q, *caches, k, v, *rotary, **options),)

    def all_fp8_step(self):
        return self.step(fp8=True, dtype=self.fp8)

    def paged_step(self, page=16, cache_seqlens=(7, 45), block_table=((1, -1, BIG), (0, 2, 3)), **options):
        return self.step((4, page), cache_seqlens=cache_seqlens, block_table=list(block_table), **options)

    def unified(self, cu_seqlens_q=(0, 1, 132), seqused_k=(49, 144), table=((4, 0, -1), (1, 2, 3)), num_splits=0):
        """A decode and a prefill, which get a launch each."""
        q, k, v = self.randn(132, HEADS, 64), self.randn(5, 48, KV_HEADS, 64), self.randn(5, 48, KV_HEADS, 64)
        lengths = (self.index(cu_seqlens_q), 131, self.index(seqused_k), 144)
        rest = (None, True, (-1, -1), self.index(table))
        return (flash_ck.unified_attention(q, k, v, None, *lengths, *rest, num_splits=num_splits),)

    def latent(self, page=64, table=((1, 0), (2, 3)), topk=0, **options):
        """Absorbed MLA. Lists of keys hold values on either side of the live ones."""
        cache, lengths = self.randn(4, page, 1, 576), self.index([page + 1, 2 * page])
        indices = torch.randint(-9, 3 * page, (2, 2, topk)).int().to(self.device) if topk else None
        where = {"cache_seqlens": lengths, "block_table": self.index(table), "indices": indices}
        where |= self.indices(options)
        return (flash_ck.flash_attn_with_kvcache(self.randn(2, 2, 5, 576), cache, cache[..., :512], **where),)

    def scaled_rows(self):
        cache = torch.randint(60, (3, 16, 1, 656), dtype=torch.uint8).to(self.device)
        options = {"is_fp8_kvcache": True, "indices": self.index([[[47, -1, 48, BIG, -BIG, *range(0, 47)] * 2]])}
        return flash_mla.flash_mla_with_kvcache(self.randn(1, 1, 5, 576), cache, None, None, 512, None, **options)

    def ragged_step(self, offsets=(0, 1, 7), rotary_seqlens=(3, 197)):
        caches, rotary = (self.randn(2, 203, KV_HEADS, 64) for _ in "kv"), (self.randn(203, 16) for _ in "cs")
        q, k, v = (self.randn(7, heads, 64) for heads in (HEADS, KV_HEADS, KV_HEADS))
        where = {key: list(offsets) for key in ("cu_seqlens_q", "cu_seqlens_k_new")}
        where |= {"cache_seqlens": [7, 197], "rotary_seqlens": list(rotary_seqlens), "max_seqlen_q": 6}
        return (flash_ck.flash_attn_with_kvcache(q, *caches, k, v, *rotary, causal=True, **self.indices(where)),)

    def combine(self):
        partial_results = (self.randn(*shape, dtype=torch.float32) for shape in ((11, 2, 5, 3, 64), (11, 2, 3, 5)))
        return flash_ck.flash_attn_combine(*partial_results)


GOOD = {
    "dense": partial(Calls.dense, causal=True),
    "unpacked heads": partial(Calls.dense, queries=261, kv_heads=HEADS, d=128, window_size=(70, 9)),
    "head dim tails": partial(Calls.dense, d=72, dv=40),
    "head dims 192 and 128": partial(Calls.dense, d=192, dv=128, causal=True),
    "head dim 256": partial(Calls.dense, queries=75, keys=77, d=256, causal=True),
    "used lengths": partial(Calls.dense, seqused_q=[0, 130], seqused_k=[77, 0]),
    "split": partial(Calls.dense, num_splits=3),
    "deterministic": partial(Calls.dense, deterministic=True, window_size=(64, 0)),
    "dropout": partial(Calls.dense, dropout_p=0.2, return_attn_probs=True),
    "aligned bias": partial(Calls.biased, rows=(2, HEADS, 141), keys=200),
    "broadcast bias": partial(Calls.biased, rows=(141,), keys=203),
    "deterministic bias in fp16": partial(Calls.biased, rows=(1,), keys=203, dtype=torch.float16, deterministic=True),
    "shared bias": partial(Calls.shared_bias, keys=299),
    "short shared bias": partial(Calls.shared_bias, keys=89),
    "banded heads": partial(Calls.dense, queries=261, keys=270, causal=True, num_splits=1),
    "side by side": Calls.side_by_side,
    "like lengths": Calls.like_lengths,
    "varlen": Calls.varlen,
    "deterministic varlen": partial(Calls.varlen, deterministic=True),
    "long deterministic varlen": partial(Calls.varlen, hint=301, deterministic=True),
    "short": partial(Calls.dense, queries=49, keys=49, causal=True),
    "few keys": partial(Calls.dense, queries=901, keys=77),
    "low hint": partial(Calls.varlen, hint=16),
    "listed tensor": partial(Calls.biased, rows=(141,), keys=520),
    "listed blocks": Calls.blocks,
    "listed deterministic": partial(Calls.blocks, deterministic=True),
    "largest logits": partial(Calls.dense, num_splits=3, return_max_logits=True),
    "column-major values": Calls.column_major,
    "fp32": partial(Calls.dense, d=72, dtype=torch.float32, causal=True),
    "wide fp32": Calls.wide_fp32,
    "jvp": partial(Calls.dense, d=128, with_tangents=True, window_size=(70, 9)),
    "varlen jvp": partial(Calls.varlen, with_tangents=True),
    "fp8": Calls.all_fp8,
    "cache": partial(Calls.step, cache_batch_idx=[0, 1], cache_leftpad=[2, 70]),
    "fp8 cache": partial(Calls.step, fp8=True),
    "fp8 rotary": Calls.all_fp8_step,
    "pages": Calls.paged_step,
    "fp8 pages": partial(Calls.paged_step, fp8=True),
    "odd pages": partial(Calls.paged_step, page=17, cache_seqlens=(7, 48)),
    "padded pages": partial(Calls.paged_step, block_table=((1, -1, BIG), (-1, 2, 3)), cache_leftpad=[7, 21]),
    "unified": Calls.unified,
    "split unified": partial(Calls.unified, num_splits=2),
    "tall": partial(Calls.dense, queries=261, keys=400, kv_heads=HEADS, num_splits=1),
    "head dim 512": partial(Calls.dense, queries=75, keys=77, d=512, causal=True),
    "latent": Calls.latent,
    "latent in odd pages": partial(Calls.latent, page=35),
    "latent in padded pages": partial(Calls.latent, cache_leftpad=[9, 128]),
    "chosen keys": partial(Calls.latent, topk=70),
    "chosen keys of ordinary heads": partial(Calls.step, indices=[[[-1, 5, 202, BIG, 203]] * 3] * 2),
    "scaled rows": Calls.scaled_rows,
    "ragged append": Calls.ragged_step,
    "combine": Calls.combine,
}
WILD, UNORDERED = (-BIG - 1, BIG, 9, -7, 2**30), (0, 200, 3, 999, 100)
GARBAGE = {
    "wild query offsets": partial(Calls.varlen, cu_seqlens_q=WILD),
    "wild key offsets": partial(Calls.varlen, cu_seqlens_k=WILD),
    "unordered offsets": partial(Calls.varlen, cu_seqlens_q=UNORDERED, cu_seqlens_k=(7, 290, 5, 302, 0)),
    "unordered deterministic": partial(Calls.varlen, cu_seqlens_q=UNORDERED, cu_seqlens_k=WILD, deterministic=True),
    "long unordered deterministic": partial(
        Calls.varlen, cu_seqlens_q=UNORDERED, cu_seqlens_k=WILD, hint=301, deterministic=True
    ),
    "unordered short": partial(Calls.varlen, cu_seqlens_q=UNORDERED, cu_seqlens_k=WILD, hint=16),
    "unordered listed": partial(
        Calls.varlen,
        cu_seqlens_q=UNORDERED,
        cu_seqlens_k=(7, 290, 5, 302, 0),
        num_splits=1,
        mask_mod=lambda b, h, i, j: j < 99,
    ),
    "unordered side by side": partial(Calls.side_by_side, unordered=True),
    "unordered jvp": partial(Calls.varlen, cu_seqlens_q=UNORDERED, cu_seqlens_k=WILD, with_tangents=True),
    "wild blocks": partial(Calls.blocks, counts=(BIG, -1, 3), indices=((-1, 4, BIG), (2, 9, 9), (-BIG, 2, 2))),
    "wild used lengths": partial(Calls.dense, seqused_q=[-1, BIG], seqused_k=[BIG, 204]),
    "full cache": partial(Calls.step, cache_seqlens=(203, 202)),
    "wild cache lengths": partial(Calls.step, cache_seqlens=(-9, BIG)),
    "wild entries": partial(Calls.step, cache_batch_idx=[-1, 2], cache_leftpad=[-9, BIG]),
    "wild pages": partial(Calls.paged_step, cache_seqlens=(40, BIG), block_table=((-1, 4, BIG), (2**30, 3, -BIG))),
    "wild padding of pages": partial(Calls.paged_step, cache_seqlens=(BIG, 45), cache_leftpad=[BIG, -BIG]),
    "wild padding of latent pages": partial(Calls.latent, cache_leftpad=[-9, BIG], topk=70),
    "wild latent pages": partial(Calls.latent, table=((-1, 4), (BIG, 3)), topk=70),
    "wild ragged append": partial(Calls.ragged_step, offsets=(5, -3, BIG), rotary_seqlens=(-9, BIG)),
    "wild unified": partial(Calls.unified, cu_seqlens_q=(5, -3, BIG), seqused_k=(BIG, 145)),
    "wild unified pages": partial(Calls.unified, table=((5, -1, BIG), (0, 2**30, 4))),
}
NAMES = (*GOOD, *GARBAGE)


@separate_workspaces()
def run(calls, name):
    if name in GOOD:
        for result in GOOD[name](calls):
            assert result.detach().cpu().isfinite().all(), f"{name}: a result is not finite"
        return
    with mock.patch.object(bounds, "check_values", lambda *_, **__: None):  # which CPU tensors always meet
        for result in GARBAGE[name](calls):
            result.detach().cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"by default, all: {', '.join(NAMES)}")
    parser.add_argument("--pipeline", choices=["best", "portable"], help="by default, both")
    arguments = parser.parse_args()

    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # read at the first allocation
    calls, started = Calls("cuda" if torch.cuda.is_available() else "cpu"), time.monotonic()
    if calls.device == "cuda":
        calls.randn(8)
        assert not torch.cuda.memory_reserved(), "set PYTORCH_NO_CUDA_MEMORY_CACHING=1: the allocator is caching"
    for pipeline in [arguments.pipeline] if arguments.pipeline else ["best", "portable"]:
        os.environ["FLASH_CK_PIPELINE"] = "portable" if pipeline == "portable" else ""
        for name in arguments.names or NAMES:
            print(f"{time.monotonic() - started:5.1f} s  {pipeline}: {name}", flush=True)
            run(calls, name)
    print(f"{time.monotonic() - started:5.1f} s  finished on {calls.device}")


if __name__ == "__main__":
    main()
