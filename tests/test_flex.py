"""The function in FlexAttention's image."""

import inspect
import warnings

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch

from flash_ck.integrations.flex import flex_attention
from tests.support.verify import verify
from tests.test_block_mask import as_dense, hand_built

needs_aux = pytest.mark.skipif(torch.__version__ < "2.9", reason="needs torch 2.9")


def tilted(score, b, h, i, j):
    return score.tanh() * (h + 2) + (j - i + b) / 16


def test_it_has_pytorchs_parameters():
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(f).parameters.values()]
        for f in (flex_attention, pytorch.flex_attention)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=str)
def test_it_means_what_flex_attention_does(order):
    """With one batch entry of keys for all, values of another head dim, and queries that see nothing."""
    query = torch.empty_permuted((2, 4, 40, 16), order, dtype=torch.float64).normal_(0.5)
    key, value = (torch.randn(1, 2, 50, d, dtype=torch.float64) + 0.5 for d in (16, 8))
    mask = pytorch.create_block_mask(lambda b, h, i, j: j < i - 3 * b, 2, None, 40, 50, "cpu", 16)
    arguments = (query, key, value, tilted, mask, 0.3, True, True, {"BLOCK_M": 64})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is not compiled, and that return_lse is deprecated
        expected = pytorch.flex_attention(*arguments)
    found = flex_attention(*arguments)
    torch.testing.assert_close(found, expected)
    assert found[0].stride() == expected[0].stride()


def test_training_under_inductor_with_lengths_and_masks_that_vary(use_backend):
    @torch.compile(fullgraph=True, dynamic=True)
    def compiled(q, k, v, mask):
        inputs = (x.transpose(1, 2) for x in (q, k, v))
        out, lse = flex_attention(*inputs, tilted, mask, enable_gqa=True, return_lse=True)
        return out.transpose(1, 2), lse

    backend = use_backend("torch")
    torch.compiler.reset()
    for lengths in ((70, 150), (100, 210)):
        mask = hand_built(backend, (1, 4), lengths, (16, 12))
        q, k, v = (x + 0.5 for x in backend.qkv(3, *lengths, 4, 2))
        options = {"score_mod": tilted, "attn_mask": as_dense(mask, 3, 4), "through_lse": True}
        with torch._dynamo.config.patch(error_on_recompile=True):
            verify(backend, q, k, v, lambda q, k, v, mask=mask, **_: compiled(q, k, v, mask), **options)


@needs_aux
@pytest.mark.parametrize("compiled", [False, True])
def test_return_aux(compiled):
    x = torch.randn(1, 2, 9, 16, dtype=torch.float64)
    function = torch.compile(flex_attention, fullgraph=True, backend="eager") if compiled else flex_attention
    out, aux = function(x, x, x, return_aux=pytorch.AuxRequest(lse=True))
    assert isinstance(aux, pytorch.AuxOutput) and aux.max_scores is None
    torch.testing.assert_close((out, aux.lse), ((x @ x.mT / 4).softmax(-1) @ x, (x @ x.mT / 4).logsumexp(-1)))
    assert function(x, x, x, return_aux=pytorch.AuxRequest())[1] == (None, None)


@needs_aux
def test_max_scores_and_a_learned_temperature():
    x, learned = torch.randn(1, 2, 9, 16), (0.5 + torch.rand(2)).requires_grad_()
    out, aux = flex_attention(
        x, x, x, lambda score, b, h, i, j: score * learned[h], return_aux=pytorch.AuxRequest(max_scores=True)
    )
    scores = x.double() @ x.double().mT / 4 * learned[:, None, None]
    assert aux.lse is None
    torch.testing.assert_close(aux.max_scores, scores.amax(-1).float())
    losses = (out.square().sum(), (scores.softmax(-1) @ x.double()).square().sum())
    torch.testing.assert_close(*(torch.autograd.grad(loss, learned) for loss in losses), rtol=1e-4, atol=0)


@needs_aux
def test_aux_that_is_refused():
    x = torch.randn(1, 2, 9, 16)
    with pytest.raises(ValueError, match="return_lse must be False"):
        flex_attention(x, x, x, return_lse=True, return_aux=pytorch.AuxRequest(lse=True))


def test_refusals_name_the_cause():
    x = torch.randn(3, 2, 9, 16)
    with pytest.raises(ValueError, match="enable_gqa"):
        flex_attention(x, x[:, :1], x[:, :1])
    with pytest.raises(ValueError, match="batch size"):
        flex_attention(x, x[:2], x[:2])
    with pytest.raises(ValueError, match="query must have shape"):
        flex_attention(x[0], x, x)
    with pytest.raises(TypeError, match="return_aux"):
        flex_attention(x, x, x, return_aux=True)
