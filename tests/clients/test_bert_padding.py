"""Between a padded batch and its tokens."""

import torch

from flash_ck import bert_padding

MASK = torch.tensor([[0, 1, 2, 0], [0, 0, 0, 0], [1, 1, 1, 0]])


def test_unpad_and_pad():
    x = torch.randn(3, 4, 2, 5, requires_grad=True)
    packed, indices, cu_seqlens, longest, used = bert_padding.unpad_input(x, MASK)
    assert (indices.tolist(), cu_seqlens.tolist(), used.tolist()) == ([1, 2, 8, 9, 10], [0, 2, 2, 5], [2, 0, 3])
    assert (indices.dtype, cu_seqlens.dtype, used.dtype, type(longest), longest) == (
        torch.int64,
        torch.int32,
        torch.int32,
        int,
        3,
    )
    padded, real = bert_padding.pad_input(packed, indices, 3, 4), (MASK != 0)[..., None, None]
    assert torch.equal(padded, x * real)
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0], real.expand_as(x).float())


def test_unused_slots_are_kept_but_not_used():
    unused = torch.tensor([[0, 0, 0, 1], [1, 0, 0, 0], [0, 0, 0, 1]])
    _, _, cu_seqlens, longest, used = bert_padding.unpad_input(torch.randn(3, 4), MASK, unused)
    assert (cu_seqlens.tolist(), longest, used.tolist()) == ([0, 3, 4, 8], 4, [2, 0, 3])


def test_concatenated_sequences():
    x, lengths = torch.arange(8).view(2, 4), torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    packed, _, cu_seqlens, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (packed.tolist(), cu_seqlens.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def test_residual_gradients_add():
    x = torch.randn(3, 2, requires_grad=True)
    picked, residual = bert_padding.index_first_axis_residual(x, torch.tensor([2]))
    (picked.sum() + residual.sum()).backward()
    assert x.grad[:, 0].tolist() == [1, 1, 2]
