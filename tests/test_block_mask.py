"""PyTorch's BlockMask. Uncompiled FlexAttention ignores its lists, so the reference is a dense mask made by hand."""

import itertools

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import flash_ck
from tests.support import layouts
from tests.support.verify import verify


def striped(b, h, i, j):
    return (i + 2 * j + b + h) % 3 != 0


def hand_built(backend, leading, lengths, size, with_full=True):
    """Lists in any order, and after each count junk that would be a valid block."""
    rows, columns = (-(-length // side) for length, side in zip(lengths, size, strict=True))
    order = backend.rand(*leading, rows, columns).argsort(-1).int()
    lists = []
    for indices in order.tensor_split(2, -1)[: 1 + with_full]:
        lists += [torch.randint_like(order[..., 0], indices.shape[-1] + 1), indices.clone()]
    lists += [None] * (4 - len(lists))
    return BlockMask(lengths, *lists, *lists, size, striped)  # the lists by query, which we never read, are wrong


def as_dense(mask, batch, heads):
    (queries, keys), (height, width) = mask.seq_lengths, mask.BLOCK_SIZE
    dense = torch.zeros(batch, heads, queries, keys, dtype=torch.bool)
    lists = [(mask.kv_num_blocks, mask.kv_indices, False), (mask.full_kv_num_blocks, mask.full_kv_indices, True)]
    for b, h, (counts, indices, is_full) in itertools.product(range(batch), range(heads), lists):
        if counts is None:
            continue
        counts, indices = counts[(None,) * (3 - counts.dim())], indices[(None,) * (4 - indices.dim())]
        at = (b % counts.shape[0], h % counts.shape[1])
        shown = mask.mask_mod(b, h, torch.arange(queries)[:, None], torch.arange(keys)) | is_full
        for row, (count, columns) in enumerate(zip(counts[at].tolist(), indices[at].tolist(), strict=True)):
            for column in (x for x in columns[: max(count, 0)] if 0 <= x * width < keys):
                block = (slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width))
                dense[b, h][block] |= shown[block]
    return dense.to(mask.kv_indices.device)


def verify_blocks(backend, mask, function=layouts.dense, batch=2, heads=4, **options):
    def attend(attn_mask, **arguments):
        return function(block_mask=mask, **arguments)

    q, k, v = (x + 0.5 for x in backend.qkv(batch, *mask.seq_lengths, heads, 2))
    verify(backend, q, k, v, attend, attn_mask=as_dense(mask, batch, heads), **options)


def test_hand_built_lists_and_bad_values_in_them(backend):
    mask = hand_built(backend, (2, 4), (100, 150), (24, 20))
    verify_blocks(backend, mask)
    for counts, indices in ((mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices)):
        counts[0], counts[1, 0] = 2**31 - 1, -5
        indices[..., 1] = backend.index([-1, 8, 2**31 - 1, -(2**31), 9])
        indices[..., 3] = indices[..., 0]
    verify_blocks(backend, mask)


@pytest.mark.parametrize(
    ("leading", "size", "with_full"),
    [((1, 1), (1, 7), True), ((1, 4), (256, 16), False), ((3, 2), (16, 64), True), ((), (32, 32), True)],
    ids=str,
)
def test_block_sizes_and_broadcasting(use_backend, leading, size, with_full):
    backend = use_backend("torch")
    verify_blocks(backend, hand_built(backend, leading, (70, 90), size, with_full))


def test_it_combines_with_the_other_masks(use_backend):
    def mask_mod(b, h, i, j):
        return i != j

    def shifted(b, h, i, j):
        i += 1
        return striped(b, h, i - 1, j)

    backend = use_backend("torch")
    mask = hand_built(backend, (2, 1), (70, 70), (16, 16))
    mask.mask_mod = shifted
    verify_blocks(backend, mask, causal=True, mask_mod=mask_mod, seqused_k=backend.index([70, 41]))


def test_a_mask_that_pytorch_made_is_its_function(use_backend):
    def mask_mod(b, h, i, j):
        return (document[b, i] == document[b, j]) & (j <= i)

    def attend(mask_mod, **arguments):
        return layouts.dense(block_mask=create_block_mask(mask_mod, 2, None, 150, 150, "cpu", 32), **arguments)

    backend, document = use_backend("torch"), torch.arange(150) // torch.tensor([[100], [45]])
    verify(backend, *backend.qkv(2, 150, 150), attend, mask_mod=mask_mod)


def test_no_value_is_read_on_the_host():
    """A meta tensor has none."""
    q = torch.empty(2, 64, 4, 64, dtype=torch.bfloat16, device="meta")
    mask = create_block_mask(striped, None, 2, 64, 64, "cpu", 16).to("meta")
    assert flash_ck.flash_attn_func(q, q, q, block_mask=mask).shape == q.shape


def changed(mask, **fields):
    vars(mask).update(fields)
    return mask


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.to_dense(), "BlockMask"),
        (lambda m: changed(m, seq_lengths=(64, 63)), r"lengths, \(64, 64\)"),
        (lambda m: changed(m, seq_lengths=(128, 64)), "lengths"),
        (lambda m: m.to("meta"), "must be on cpu"),
        (lambda m: changed(m, full_kv_indices=m.full_kv_indices.to("meta")), "full_kv_indices must be on cpu"),
        (lambda m: changed(m, kv_indices=m.kv_indices.float()), "kv_indices must have dtype"),
        (lambda m: changed(m, kv_indices=m.kv_indices[:, :1]), "a list for each"),
        (lambda m: changed(m, BLOCK_SIZE=(8, 16)), r"shape \(batch, heads, 8\)"),
        (lambda m: changed(m, BLOCK_SIZE=(16, 0)), "positive"),
        (lambda m: changed(m[:, :3], mask_mod=striped), "heads must be q's, 4"),
        (lambda m: changed(m, mask_mod=1), "mask_mod must be a function"),
    ],
)
def test_refusals_name_the_cause(change, message):
    q, mask = torch.randn(1, 64, 4, 8), create_block_mask(striped, 1, 4, 64, 64, "cpu", 16)
    with pytest.raises((TypeError, ValueError), match=f"block_mask.*{message}"):
        flash_ck.flash_attn_func(q, q, q, block_mask=change(mask))
