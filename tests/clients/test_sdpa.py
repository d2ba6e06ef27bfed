"""The function in SDPA's image, and flash_ck as PyTorch's flash backend."""

import contextlib
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.nn import attention
from torch.nn.attention.bias import causal_lower_right

from flash_ck.backends import kernels
from flash_ck.integrations import _aten, sdpa
from tests.support import layouts
from tests.support.verify import verify

needs_activation = pytest.mark.skipif(torch.__version__ < "2.11", reason="needs torch 2.11")

CASES = {
    "plain": ((2, 4, 5), (2, 4, 7), None, {"scale": 0.3}),
    "top-left": ((2, 4, 5), (2, 4, 7), None, {"is_causal": True}),
    "more queries": ((2, 4, 7), (2, 4, 5), None, {"is_causal": True}),
    "gqa": ((2, 4, 5), (2, 2, 7), (2, 1, 5, 7), {"enable_gqa": True}),
    "2 axes": ((5,), (7,), (5, 7), {}),
    "3 axes": ((3, 5), (3, 7), (3, 1, 7), {}),
    "5 axes": ((2, 3, 4, 5), (2, 3, 4, 7), (3, 1, 5, 7), {}),
    "5 axes, one mask": ((2, 3, 4, 5), (2, 3, 4, 7), (5, 7), {}),
    "broadcast keys": ((2, 4, 5), (1, 1, 7), None, {}),
    "broadcast queries": ((1, 5), (2, 4, 7), (1, 7), {}),
}


@pytest.mark.parametrize("float_mask", [False, True])
@pytest.mark.parametrize(("queries", "keys", "mask", "options"), CASES.values(), ids=CASES)
def test_it_means_what_sdpa_does(queries, keys, mask, options, float_mask):
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((*queries, 8), (*keys, 8), (*keys, 6))
    ]
    if mask:
        inputs.append(
            torch.randn(mask, dtype=torch.float64, requires_grad=True) if float_mask else torch.rand(mask) < 0.5
        )
    results = []
    for function in (sdpa.scaled_dot_product_attention, F.scaled_dot_product_attention):
        with attention.sdpa_kernel(attention.SDPBackend.MATH):
            out = function(*inputs, **options)
        results.append((out, torch.autograd.grad(out.square().sum(), [x for x in inputs if x.requires_grad])))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("value_dim", [8, 6])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 2), (0, 1, 3, 2, 4)], ids=str)
def test_the_output_is_laid_out_as_the_query_is(order, value_dim):
    shape = (2, 3, 4, 5, 8)[-len(order) :]
    q = torch.empty_permuted(shape, order).normal_()
    k, v = torch.randn(shape), torch.randn(*shape[:-1], value_dim)
    found = sdpa.scaled_dot_product_attention(q, k, v).permute(order).view(-1)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(q, k, v).permute(order).flatten())


def test_the_layout_holds_in_a_compiled_training_step():
    def step(attend, q):
        out = attend(q, q, q).view(2, -1)
        return out, torch.autograd.grad(out.square().sum(), q)

    compiled = torch.compile(sdpa.scaled_dot_product_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (5, 7):
        q = torch.randn(2, 3, length, 8, dtype=torch.float64, requires_grad=True)
        torch.testing.assert_close(step(compiled, q), step(F.scaled_dot_product_attention, q))


@pytest.mark.parametrize("empty", ["b", "h", "q", "k", "d", "v", "bhqkd"])
def test_any_axis_may_be_empty(empty):
    shapes = [[0 if axis in empty else 3 for axis in axes] for axes in ("bhqd", "bhkd", "bhkv")]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    outs = [sdpa.scaled_dot_product_attention(*inputs)]
    with attention.sdpa_kernel(attention.SDPBackend.MATH):  # torch 2.11's default divides by the number of heads
        outs.append(F.scaled_dot_product_attention(*inputs))
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), inputs)) for out in outs))


def test_a_causal_bias():
    q, k = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8)
    expected = F.scaled_dot_product_attention(q, k, k, torch.ones(3, 7, dtype=torch.bool).tril(4))
    torch.testing.assert_close(sdpa.scaled_dot_product_attention(q, k, k, causal_lower_right(3, 7)), expected)


def test_its_signature_and_refusals():
    parameters = inspect.signature(sdpa.scaled_dot_product_attention).parameters
    assert list(parameters) == [a.name for a in torch.ops.aten.scaled_dot_product_attention.default._schema.arguments]
    q, k = torch.randn(1, 4, 3, 8), torch.randn(1, 2, 3, 8)
    with pytest.raises(ValueError, match="enable_gqa"):
        sdpa.scaled_dot_product_attention(q, k, k)
    with pytest.raises(TypeError, match="attn_mask"):
        sdpa.scaled_dot_product_attention(q, q, q, torch.ones(3, 3, dtype=torch.int32))


@pytest.mark.parametrize("dropout_p", [0.0, 0.2])
def test_the_aten_ops_train(backend, dropout_p):
    """They have no kernels of their own for the CPU, so there the same override can be tried without a GPU."""

    def attend(q, k, v, dropout_p, causal):
        query, key, value = (x.transpose(1, 2).contiguous() for x in (q, k, v))
        out, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, causal)
        assert out.is_contiguous()
        return out.transpose(1, 2), lse

    override = _aten.Override("CUDA" if backend.is_gpu else "CPU")
    try:
        verify(backend, *backend.qkv(2, 70, 90, 4, 2), attend, dropout_p=dropout_p, causal=True)
        q, ends = backend.randn(30, 2, 64).requires_grad_(), backend.index([0, 10, 30])
        out = torch.ops.aten._flash_attention_forward(q, q, q, ends, ends, 20, 20, 0.0, True, False)[0]
        assert torch.equal(out[10], q[10]) and torch.autograd.grad(out[10].sum(), q)[0][10].sub(1).abs().max() < 0.01
    finally:
        override.remove()
    assert len(backend.calls) == 2


@pytest.mark.parametrize(
    ("biased", "d", "dtype"), [(False, 512, torch.bfloat16), (True, 512, torch.bfloat16), (False, 36, torch.float32)]
)
def test_the_efficient_ops_train_wide_heads_and_fp32(backend, biased, d, dtype):
    def attend(q, k, v, causal, diagonal, bias=None):
        inputs = (*(x.transpose(1, 2) for x in (q, k, v)), bias if bias is None else bias.expand(1, 2, -1, -1))
        out, lse, *_ = efficient(*inputs, True, 0.0, causal)
        on_meta = efficient(*(x if x is None else x.to("meta") for x in inputs), True, 0.0, causal)
        assert [(x.shape, x.stride()) for x in (out, lse)] == [(x.shape, x.stride()) for x in on_meta[:2]]
        return out.transpose(1, 2), lse[..., :70]

    efficient, bias = torch.ops.aten._scaled_dot_product_efficient_attention, backend.randn(70, 150) if biased else None
    override = _aten.Override("CUDA" if backend.is_gpu else "CPU")
    try:
        verify(backend, *backend.qkv(1, 70, 150, d=d, dtype=dtype), attend, causal=True, diagonal="top_left", bias=bias)
        narrow = backend.randn(1, 2, 16, 256)
        with contextlib.nullcontext() if backend.is_gpu else pytest.raises(ValueError, match="above 256"):
            efficient(narrow, narrow, narrow, None, False)  # PyTorch has no kernel for the CPU to fall back on
    finally:
        override.remove()
    assert len(backend.calls) == 1


@pytest.fixture
def pytorchs_flash_ops(backend):
    """On the CPU, where PyTorch has no kernels for them, plain attention stands in. Its dropout follows its seed."""

    def plain(q, k, v, dropout_p, seed):
        chances = torch.rand(*q.shape[:3], k.shape[2], generator=torch.Generator().manual_seed(seed))
        return ((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) * (chances >= dropout_p)) @ v

    def forward(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
        state = torch.randint(2**31, (2,)).view(torch.uint64), torch.empty((), dtype=torch.uint64)
        lse, debug_mask = q.new_zeros(q.shape[:3], dtype=torch.float32), q.new_zeros(int(return_debug_mask))
        return plain(q, k, v, dropout_p, state[0][0].item()), lse, None, None, 0, 0, *state, debug_mask

    def backward(dout, q, k, v, out, lse, ends_q, ends_k, max_q, max_k, dropout_p, is_causal, seed, offset, **_):
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
            return torch.autograd.functional.vjp(lambda *x: plain(*x, dropout_p, seed[0].item()), (q, k, v), dout)[1]

    library = torch.library.Library("aten", "IMPL", "CPU")
    if not backend.is_gpu:
        library.impl("_scaled_dot_product_flash_attention", forward)
        library.impl("_scaled_dot_product_flash_attention_backward", backward)
    yield
    library._destroy()


@needs_activation
@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
@pytest.mark.parametrize("beyond", ["head dim 520", "a debug mask"])
def test_what_we_cannot_serve_stays_pytorchs(backend, pytorchs_flash_ops, beyond, dropout_p):
    if backend.is_gpu and beyond == "head dim 520" and not torch.version.hip:
        pytest.skip("PyTorch's flash kernels take this head dim only on ROCm")
    if backend.is_gpu and beyond == "a debug mask" and not dropout_p:
        pytest.skip("PyTorch's flash kernels may want dropout with a debug mask")
    inputs = [backend.randn(1, 2, 16, 520 if beyond == "head dim 520" else 64).requires_grad_() for _ in range(3)]

    def train():
        torch.manual_seed(1)
        out = torch.ops.aten._scaled_dot_product_flash_attention(*inputs, dropout_p, False, beyond == "a debug mask")[0]
        # Without dropout, either library's backward pass can follow a debug mask.
        return out, torch.autograd.grad(out.sum(), inputs) if dropout_p or beyond == "head dim 520" else None

    expected, override = train(), _aten.Override("CUDA" if backend.is_gpu else "CPU")
    try:
        torch.testing.assert_close(train(), expected, atol=0, rtol=0)
        assert not backend.calls
        torch.ops.aten._scaled_dot_product_flash_attention(*(x[..., :64] for x in inputs))
        assert len(backend.calls) == 1
    finally:
        override.remove()


@pytest.mark.gpu
@needs_activation
def test_a_gpu_without_kernels_stays_pytorchs(backend, monkeypatch):
    def no_kernels(index):
        raise ValueError("flash_ck has no kernels for the target")

    q = backend.randn(1, 2, 16, 64)
    with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
        expected = F.scaled_dot_product_attention(q, q, q)
    monkeypatch.setattr(kernels, "for_gpu", no_kernels)
    monkeypatch.setattr(_aten, "_has_kernels", _aten._has_kernels.__wrapped__)
    sdpa.activate()
    try:
        with pytest.warns(UserWarning, match="stays PyTorch's"):
            assert torch.equal(F.scaled_dot_product_attention(q, q, q), expected)
    finally:
        attention.restore_flash_attention_impl()


@needs_activation
def test_cudnn_stays_on_where_it_may_be_the_only_backend():
    with attention.sdpa_kernel([attention.SDPBackend.FLASH_ATTENTION, attention.SDPBackend.CUDNN_ATTENTION]):
        sdpa.activate()
        is_on = torch.backends.cuda.cudnn_sdp_enabled()
        attention.restore_flash_attention_impl()
    assert is_on


def test_an_older_torch_is_told_what_to_call(monkeypatch):
    monkeypatch.delattr(attention, "restore_flash_attention_impl", raising=False)
    with pytest.raises(RuntimeError, match=r"needs torch 2\.11 or later"):
        sdpa.activate()


@needs_activation
def test_activation_can_be_undone():
    sdpa.activate()
    assert attention.current_flash_attention_impl() == "CK" and not torch.backends.cuda.cudnn_sdp_enabled()
    assert "_aten.py" in torch._C._dispatch_dump("aten::_flash_attention_forward")
    attention.restore_flash_attention_impl()
    assert torch.backends.cuda.cudnn_sdp_enabled()
    assert "_aten.py" not in torch._C._dispatch_dump("aten::_flash_attention_forward")


@pytest.mark.gpu
@needs_activation
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("kv_heads", "d"), [(2, 64), (4, 512)])
def test_one_line_moves_sdpa_over(backend, compiled, kv_heads, d):
    def stock(q, k, v):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, enable_gqa=True)

    def attend(q, k, v, causal):
        out = (torch.compile(stock, fullgraph=True) if compiled else stock)(q, k, v).transpose(1, 2)
        assert len(backend.calls) == 1
        return out, layouts.dense(q, k, v, causal=causal)[1]

    sdpa.activate()
    try:
        verify(backend, *backend.qkv(2, 200, 200, 4, kv_heads, d), attend, causal=True)
    finally:
        attention.restore_flash_attention_impl()
