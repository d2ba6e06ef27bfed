"""Bad values in index tensors: an error where they can be seen, and never an access out of bounds."""

import pytest
import torch

import flash_ck
import flash_ck.backends
from flash_ck.ops import bounds
from tests import sanitize
from tests.support import layouts
from tests.support.backends import select
from tests.support.guards import Guarded
from tests.support.verify import same_bits, verify

pytestmark = pytest.mark.timeout(300)  # some of these faults would show as a hang

GUARD = 7.0


def varlen(backend, caches, cu_seqlens_q=(0, 3, 8), cu_seqlens_k=(0, 3, 8), **indices):
    q, k, v = (x[0].requires_grad_() for x in backend.qkv(1, 8, 8))
    lengths = (backend.index(cu_seqlens_q), backend.index(cu_seqlens_k), 8, 8)
    indices = {name: backend.index(values) for name, values in indices.items()}
    flash_ck.flash_attn_varlen_func(q, k, v, *lengths, causal=True, **indices).sum().backward()


def step(backend, caches, cache_seqlens=(3, 3), **indices):
    q, k, v = backend.qkv(2, 1, 1)
    indices = {name: backend.index(values) for name, values in {"cache_seqlens": cache_seqlens, **indices}.items()}
    flash_ck.flash_attn_with_kvcache(q, *caches, k, v, causal=True, **indices)


CASES = [
    (varlen, {"cu_seqlens_q": [0, 5, 3]}),
    (varlen, {"cu_seqlens_q": [0, 3, 99]}),
    (varlen, {"cu_seqlens_q": [1, 3, 8]}),
    (varlen, {"cu_seqlens_q": [-(2**31), 2**31 - 1, 0]}),
    (varlen, {"cu_seqlens_k": [0, 5, 3]}),
    (varlen, {"cu_seqlens_k": [0, -(2**30), 2**30]}),
    (varlen, {"seqused_q": [4, 5]}),
    (varlen, {"seqused_k": [-1, 2**31 - 1]}),
    (step, {"cache_seqlens": [3, 16]}),
    (step, {"cache_seqlens": [-1, 2**31 - 1]}),
    (step, {"cache_seqlens": [16, 16], "block_table": [[0], [1]]}),
    (step, {"cache_batch_idx": [-1, 2]}),
    (step, {"cache_leftpad": [-9, 2**30]}),
    (step, {"cache_leftpad": [-9, 2**31 - 1], "block_table": [[0], [1]]}),
    (step, {"block_table": [[0, -1], [2, 2]], "cache_leftpad": [16, 3], "cache_seqlens": [20, 3]}),
    (step, {"block_table": [[-1], [2]]}),
    (step, {"block_table": [[2**30, 0], [1, 0]], "cache_seqlens": [20, 3]}),
]
each_case = pytest.mark.parametrize(("call", "indices"), CASES, ids=[str(indices) for _, indices in CASES])


@pytest.fixture
def guarded(backend):
    """Two caches of shape (2, 16, 2, 64), each with a guard entry on either side."""
    return torch.full((2, 4, 16, 2, 64), GUARD, dtype=torch.bfloat16, device=backend.device)


@each_case
def test_refused_by_name_before_anything_is_written(backend, guarded, monkeypatch, call, indices):
    if backend.is_gpu:
        monkeypatch.setenv("FLASH_CK_CHECK", "1")
    with pytest.raises(ValueError, match=next(iter(indices))):
        call(backend, guarded[:, 1:3], **indices)
    assert (guarded == GUARD).all()


@each_case
def test_unchecked_they_stay_in_bounds(backend, guarded, monkeypatch, call, indices):
    if not backend.has_kernels:
        pytest.skip("the torch backend is always behind the check")
    monkeypatch.setattr(bounds, "check_values", lambda *_, **__: None)
    call(backend, guarded[:, 1:3], **indices)
    assert (guarded[:, ::3] == GUARD).all()


@pytest.mark.parametrize("name", [name for name, call in sanitize.GARBAGE.items() if "step" not in call.func.__name__])
def test_unchecked_lengths_neither_hang_nor_write_outside_the_outputs(backend, monkeypatch, name):
    if not backend.has_kernels:
        pytest.skip("the torch backend is always behind the check")
    between_guards = Guarded(select(torch.empty(0, device=backend.device)), backend.device, {})
    monkeypatch.setattr(flash_ck.backends, "select", lambda _: between_guards)
    sanitize.run(sanitize.Calls("cpu"), name)


@pytest.mark.parametrize("kind", ["int64", "strided"])
def test_kinds_of_cache_indices(backend, kind):
    def convert(x):
        return x.long() if kind == "int64" else torch.stack([x, -x], -1)[..., 0]

    def attend(q, k, v, seqused_k, **options):
        *pools, table = layouts.paginate(k, v, seqused_k, 16)
        return layouts.cached(q, *pools, convert(seqused_k), block_table=convert(table), **options)

    verify(backend, *backend.qkv(3, 2, 70, 4, 2), attend, train=(), seqused_k=backend.index([17, 0, 70]), causal=True)


@pytest.mark.core
def test_unchecked_append_with_no_room_writes_nothing(backend, guarded, monkeypatch):
    if not backend.has_kernels:
        pytest.skip("the torch backend is always behind the check")
    monkeypatch.setattr(bounds, "check_values", lambda *_, **__: None)
    before = guarded.clone()
    step(backend, guarded[:, 1:3], cache_seqlens=[16, 3], block_table=[[0], [2]])
    assert same_bits(guarded, before)


@pytest.mark.parametrize("sized", ["bias", "S_dmask"])
def test_max_seqlen_k_must_cover_what_it_sizes(backend, monkeypatch, sized):
    monkeypatch.setenv("FLASH_CK_CHECK", "1")
    q, cu_seqlens = backend.randn(8, 2, 64), backend.index([0, 8])
    options = {"bias": backend.randn(2, 8, 4)} if sized == "bias" else {"dropout_p": 0.1, "return_attn_probs": True}
    with pytest.raises(ValueError, match="max_seqlen_k"):
        flash_ck.flash_attn_varlen_func(q, q, q, cu_seqlens, cu_seqlens, 4, 4, **options)
