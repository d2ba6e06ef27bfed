"""Jagged nested tensors in the function in SDPA's image."""

import pytest
import torch
from torch.nested import nested_tensor, nested_tensor_from_jagged

from flash_ck.integrations.sdpa import scaled_dot_product_attention
from tests.support import layouts, reference
from tests.support.verify import verify


def packed(x, lengths):
    return nested_tensor_from_jagged(x[layouts.live_tokens(x, lengths)], layouts.cumulative(lengths))


def with_holes(x, lengths):
    """Each sequence stays in its padded row, and two dead tokens come before the first."""
    values = torch.cat([x.new_full((2, *x.shape[2:]), torch.nan), x.flatten(0, 1)])
    return nested_tensor_from_jagged(values, 2 + x.shape[1] * torch.arange(len(x) + 1, device=x.device), lengths)


def verify_jagged(backend, lengths_q, lengths_k, nest_q=packed, nest_k=packed, function=scaled_dot_product_attention):
    def attend(q, k, v, seqused_q, seqused_k, **options):
        query, key, value = nest_q(q, seqused_q), nest_k(k, seqused_k), nest_k(v, seqused_k)
        out = function(*(x.transpose(1, 2) for x in (query, key, value)), is_causal=True, scale=0.2, enable_gqa=True)
        assert out.shape[2] == query.shape[1], "it cannot be added to the query"
        values, live = out.transpose(1, 2).values(), layouts.live_tokens(q, seqused_q)
        assert values.is_contiguous()
        padded = torch.zeros_like(q).index_put((live,), values if nest_q is packed else values[2:][live.flatten()])
        lse = reference.attention(q, k, v, torch.float32, seqused_q=seqused_q, seqused_k=seqused_k, **options).lse
        return padded, lse  # SDPA gives no LSE

    q, k, v = (x + 0.5 for x in backend.qkv(len(lengths_q), max(lengths_q), max(lengths_k), 4, 2))
    lengths = {"seqused_q": backend.index(lengths_q, torch.int64), "seqused_k": backend.index(lengths_k, torch.int64)}
    verify(backend, q, k, v, attend, causal=True, diagonal="top_left", softmax_scale=0.2, **lengths)


@pytest.mark.parametrize(("nest_q", "nest_k"), [(packed, packed), (with_holes, with_holes), (packed, with_holes)])
def test_training(backend, nest_q, nest_k):
    verify_jagged(backend, [140, 0, 33, 5], [90, 7, 70, 0], nest_q, nest_k)


def test_compiled_with_lengths_that_vary(use_backend):
    backend = use_backend("torch")
    torch.compiler.reset()
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        verify_jagged(backend, [20, 3, 9, 1, 8], [5, 30, 11, 2, 2], function=compiled)
        verify_jagged(backend, [7, 40, 1], [9, 3, 50], function=compiled)


def nested(*shapes, layout=torch.jagged):
    return nested_tensor([torch.randn(shape, dtype=torch.float64) + 0.5 for shape in shapes], layout=layout)


@pytest.mark.parametrize("shapes", [[(5, 8), (3, 8)], [(2, 5, 8), (2, 3, 8)], [(5, 2, 4, 8), (3, 2, 4, 8)]], ids=str)
def test_each_entry_attends_as_it_would_alone(shapes):
    """With no heads; with heads first in memory; and jagged along a batch axis."""
    inputs = [nested(*shapes) for _ in range(3)]
    expected = [(q @ k.mT / 8**0.5).softmax(-1) @ v for q, k, v in zip(*(x.unbind() for x in inputs), strict=True)]
    torch.testing.assert_close(list(scaled_dot_product_attention(*inputs).unbind()), expected)


def test_no_value_is_read_on_the_host():
    """A meta tensor has none."""
    values, offsets = torch.empty(9, 2, 64, device="meta"), torch.empty(4, dtype=torch.int64, device="meta")
    x = nested_tensor_from_jagged(values, offsets).transpose(1, 2)
    assert scaled_dot_product_attention(x, x, x).shape == x.shape


def test_dropout_is_passed_on():
    x = nested((50, 8), (30, 8))
    out = scaled_dot_product_attention(x, x, torch.ones_like(x), dropout_p=0.5).values()
    assert out.std() > 0.1 and 0.8 < out.mean() < 1.2


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_refusals_name_the_cause():
    x = nested((5, 8), (3, 8))
    for arguments, message in [
        ((x, x, x, torch.ones(5, 5)), "attn_mask must be None"),
        ((torch.randn(2, 5, 8), x, x), "query must be a nested tensor"),
        ((x, nested((5, 8), (3, 8), layout=torch.strided), x), "key must be a nested tensor of layout torch.jagged"),
        ((x, nested((8, 8)), x), "key must have the batch size"),
        ((x, x, nested((3, 8), (5, 8))), "value must have the offsets"),
        ((x.transpose(1, 2),) * 3, "query must have shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            scaled_dot_product_attention(*arguments)
