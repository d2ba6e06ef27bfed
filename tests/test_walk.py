"""Calls that walk by a mask's lists: long ones, and those with `num_splits=1`."""

import math

import pytest
import torch
import torch.nn.functional as F

import flash_ck
from tests.support import layouts
from tests.support.verify import same_bits, verify


def patches(backend, batch, heads, queries, keys, side=96):
    """Squares that are hidden, shown or speckled, and not aligned with any tile."""
    kinds = torch.randint(5, (batch, heads, queries // side + 1, keys // side + 1), device=backend.device)
    kinds = kinds.repeat_interleave(side, 2).repeat_interleave(side, 3)[..., :queries, :keys]
    return torch.where(kinds == 0, backend.rand(*kinds.shape) < 0.5, kinds == 1).contiguous()


def shifted(backend, *sizes, **options):
    return [x + 0.5 for x in backend.qkv(*sizes, **options)]


def documents(backend, *lengths):
    document = backend.index(range(len(lengths))).repeat_interleave(backend.index(lengths))
    return lambda b, h, i, j: (document[i] == document[j]) & (j <= i)


@pytest.mark.cdna
@pytest.mark.core
def test_hidden_tiles_are_never_read(backend):
    """No tile has more than 256 keys, so none that holds a visible key reaches the NaN."""
    if not backend.has_kernels:
        pytest.skip("the torch backend has no tiles")
    q, k, v = shifted(backend, 1, 270, 900, 1)
    keys = torch.arange(900, device=backend.device)
    mask = ((keys < 130) | (keys >= 800)) & (backend.rand(270, 1) < 0.9)
    poison = torch.where((keys >= 384) & (keys < 512), math.nan, 0).to(k.dtype)[:, None, None]

    def attend(k, v, **arguments):
        return layouts.dense(k=k + poison, v=v + poison, **arguments)

    verify(backend, q, k, v, attend, attn_mask=mask[None, None], num_splits=1)


@pytest.mark.cdna
@pytest.mark.parametrize("leading", [(1, 1), (2, 1), (1, 4), (2, 4)])
def test_each_batch_entry_and_head_may_have_its_own(backend, leading):
    q, k, v = shifted(backend, 2, 270, 400, 4, 2)
    verify(backend, q, k, v, attn_mask=patches(backend, *leading, 270, 400), num_splits=1)


@pytest.mark.cdna
@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (150, 70)}, {"causal": True, "diagonal": -100}])
def test_lists_are_cut_by_the_band_and_the_lengths(backend, options):
    lengths = {"seqused_q": backend.index([270, 100]), "seqused_k": backend.index([333, 400])}
    mask = patches(backend, 1, 1, 270, 400) | patches(backend, 1, 1, 270, 400, side=200)
    verify(backend, *shifted(backend, 2, 270, 400, 4, 2), attn_mask=mask, num_splits=1, **lengths, **options)


@pytest.mark.parametrize("shape", [(2, 1, 1, 400), (1, 4, 270, 1), (2, 1, 1, 1)])
def test_broadcast_masks(backend, shape):
    verify(backend, *shifted(backend, 2, 270, 400, 4, 2), attn_mask=patches(backend, *shape, side=150), num_splits=1)


@pytest.mark.parametrize("shown", [False, True])
def test_a_mask_of_one_value_but_for_one_score(backend, shown):
    mask = torch.full((1, 1, 270, 400), shown, device=backend.device)
    mask[..., 200, 263] = not shown
    q, k, v = shifted(backend, 1, 270, 400, 4, 2)
    k[:, 263] = q[:, 200, ::2] * 2  # it would take all of the weight
    verify(backend, q, k, v, attn_mask=mask, num_splits=1)


@pytest.mark.cdna
@pytest.mark.core
@pytest.mark.parametrize("hints", [None, (270, 130)], ids=["true hints", "low hints"])
def test_varlen(backend, hints):
    """A sequence that is longer than its hint has no room for its lists."""
    lengths = {"seqused_q": backend.index([290, 0, 70]), "seqused_k": backend.index([300, 40, 100])}

    def attend(**arguments):
        return layouts.varlen(max_seqlens=hints, **arguments)

    mask_mod = documents(backend, 50, 140, 110)
    verify(backend, *shifted(backend, 3, 290, 300, 2, 1), attend, mask_mod=mask_mod, num_splits=1, **lengths)


@pytest.mark.cdna
@pytest.mark.core
def test_deterministic_gradients_wait_only_for_the_tiles_that_visit(backend):
    q, k, v = shifted(backend, 1, 270, 800, 2, 1)
    mask = patches(backend, 1, 2, 270, 800, side=130)
    mask[..., 200:520] = False
    dout = backend.randn(*q.shape)
    first, second = (verify(backend, q, k, v, attn_mask=mask, dout=dout, deterministic=True) for _ in range(2))
    assert all(same_bits(first[name], second[name]) for name in first)


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("function", [layouts.cached, layouts.paged])
def test_decoding(backend, function, num_splits):
    """Four heads share a tile, and each has its own mask."""
    q, k, v = shifted(backend, 2, 3, 2112, 8, 2)
    options = {"seqused_k": backend.index([2100, 700]), "causal": True, "num_splits": num_splits, "train": ()}
    verify(backend, q, k, v, function, mask_mod=lambda b, h, i, j: (j < 4 + h) | (j + i > 600 * (3 - 2 * b)), **options)


@pytest.mark.cdna
def test_a_mixed_batch_on_pages(backend):
    lengths = {"seqused_q": backend.index([1, 270, 2]), "seqused_k": backend.index([400, 300, 90])}
    mask_mod = lambda b, h, i, j: (j < 20) | (j > 200 + i // 4)  # noqa: E731
    q, k, v = shifted(backend, 3, 270, 400, 2, 1)
    verify(backend, q, k, v, layouts.paged_varlen, mask_mod=mask_mod, num_splits=1, train=(), **lengths)


@pytest.mark.cdna
def test_with_every_other_feature(backend):
    options = {
        "softcap": 8.0,
        "alibi_slopes": backend.rand(2) / 64,
        "dropout_p": 0.2,
        "learnable_sink": backend.rand(2),
    }
    options |= {"bias": backend.randn(1, 2, 300, 300), "attn_mask": patches(backend, 1, 1, 300, 300).int() + 0}
    options |= {"mask_mod": documents(backend, 50, 140, 110), "score_mod": lambda score, b, h, i, j: score * 0.5}
    verify(backend, *shifted(backend, 1, 300, 300, 2, 1), **options)


def test_bits_do_not_depend_on_a_sequences_companions(backend):
    q, k, v = shifted(backend, 2, 40, 2200, 2, 1)
    options = {"mask_mod": documents(backend, 10, 2190), "num_splits": 1}
    together = flash_ck.flash_attn_func(q, k, v, seqused_k=backend.index([2200, 100]), **options)
    assert same_bits(together[1:], flash_ck.flash_attn_func(q[1:], k[1:, :100], v[1:, :100], **options))


def on_intervals(device):
    """Functions of both indices, between them with every rule of mod_bounds.h, and the ways that each could fail."""
    ramp = torch.arange(520, device=device)
    times = (ramp * 0.25).masked_fill(ramp == 300, math.nan)
    large = ramp * 2**33
    blocks, distances = ramp[:45].view(5, 9) % 7 % 2 == 0, (torch.arange(1040, device=device) // 200 % 2).short()
    return [
        lambda i, j: (i - j).abs() < 70,
        lambda i, j: (i + j) // 200 == 1,
        lambda i, j: torch.div(i - j, 130, rounding_mode="trunc") != 0,
        lambda i, j: (j - i) >> 7 >= 0,
        lambda i, j: -(i - 260) * (j - 260) <= 0,
        lambda i, j: torch.minimum(i, j) > 200,
        lambda i, j: torch.maximum(i, j) < 300,
        lambda i, j: torch.where(i < j, i, j - 200) > 150,
        lambda i, j: i * 2**22 + j * 2**22 > 0,  # it wraps
        lambda i, j: (large[i] - j).int() <= -100,
        lambda i, j: (times[i] - times[j]).floor() <= 20,  # NaN is not
        lambda i, j: ~(times[i] - times[j] > 20),
        lambda i, j: (times[i] - times[j]).int() < -20,
        lambda i, j: blocks[i // 128, j // 64],
        lambda i, j: distances[i - j].bool(),  # from its end
        lambda i, j: (i // 256 ^ j // 256) == 0,
        lambda i, j: (i + j) % 3 == 0,
    ]


@pytest.mark.parametrize("part", range(2))
def test_intervals_never_claim_too_much(backend, part):
    """With equal scores, the LSE counts the keys that each query sees. Each batch entry takes another function."""
    functions = on_intervals(backend.device)[part::2]

    def mask_mod(b, h, i, j):
        shown = functions[0](i, j)
        for number, function in enumerate(functions[1:], 1):
            shown = torch.where(b == number, function(i, j), shown)
        return shown

    q, k, v = backend.qkv(len(functions), 520, 520, 1, d=16)
    _, lse = layouts.dense(q * 0, k, v, mask_mod=mask_mod, num_splits=1)
    index = torch.arange(520, dtype=torch.int32)  # on the CPU, where NaN is cast to the least integer, as we cast it
    counts = torch.stack([function(index[:, None], index).sum(1) for function in on_intervals("cpu")[part::2]])
    assert torch.equal(lse[:, 0].exp().round().long().cpu(), counts)


def test_offsets_that_are_out_of_order_lead_nowhere(backend, monkeypatch):
    if not backend.has_kernels:
        pytest.skip("the torch backend refuses them")
    monkeypatch.setattr("flash_ck.ops.bounds.check_values", lambda *arguments, **keywords: None)
    q, k, v = (x[0].requires_grad_() for x in shifted(backend, 1, 700, 700, 2, 1))
    offsets = backend.index([0, 300, 650, 20, 700, 400, 700])
    options = {"mask_mod": documents(backend, 50, 140, 110), "num_splits": 1}
    out = flash_ck.flash_attn_varlen_func(q, k, v, offsets, offsets, 700, 700, **options)
    out.backward(torch.ones_like(out))
    assert same_bits(out[:20], flash_ck.flash_attn_func(q[None, :300], k[None, :300], v[None, :300], **options)[0, :20])


@pytest.mark.gpu
def test_a_graph_follows_its_mask(backend):
    q, k, v = shifted(backend, 1, 1000, 1000, 2, 1)
    mask, limits = patches(backend, 1, 1, 1000, 1000), backend.index([0] * 1000)
    options = {"attn_mask": mask, "mask_mod": lambda b, h, i, j: j >= limits[i]}
    leaves, dout = [x.clone().requires_grad_() for x in (q, k, v)], backend.randn(*q.shape)

    def step():
        out = flash_ck.flash_attn_func(*leaves, deterministic=True, **options)
        return out, *torch.autograd.grad(out, leaves, dout)

    graph, results = backend.capture(step)
    for _ in range(2):
        mask.copy_(patches(backend, 1, 1, 1000, 1000, side=300))
        limits.random_(500)
        graph.replay()
        expected = verify(backend, q, k, v, dout=dout, deterministic=True, **options)
        assert all(same_bits(x, expected[name]) for x, name in zip(results, ("out", "dq", "dk", "dv"), strict=True))


@pytest.mark.gpu(gib=8)
def test_more_partial_tiles_than_there_is_room_for(backend):
    """Every tile is partial, and the bits of all would take 32 MiB. The mask parts the tokens into two sequences."""
    q, k, v = (x.requires_grad_() for x in shifted(backend, 1, 16384, 16384, 1))
    dout = backend.randn(*q.shape)
    out = flash_ck.flash_attn_func(q, k, v, mask_mod=lambda b, h, i, j: (i - j) % 2 == 0)
    results = [x[:, 1::2] for x in (out, *torch.autograd.grad(out, (q, k, v), dout))]
    expected = verify(backend, *(x[:, 1::2].detach() for x in (q, k, v)), dout=dout[:, 1::2])
    for result, name in zip(results, ("out", "dq", "dk", "dv"), strict=True):
        assert F.mse_loss(result.float(), expected[name].float()) < 1e-4 * expected[name].float().square().mean()
