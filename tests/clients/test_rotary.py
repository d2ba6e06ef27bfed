"""The rotary embeddings."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from flash_ck.layers import rotary
from tests.support.reference import rotate


def tables(rows=12, pairs=3):
    angles = torch.randn(rows, pairs, dtype=torch.float64)
    return angles.cos(), angles.sin()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("offsets", [0, 7, torch.tensor([4, 0], dtype=torch.int32)], ids=["0", "int", "tensor"])
@pytest.mark.parametrize("head_dim", [6, 9])
def test_rotation_and_its_gradient(interleaved, inplace, offsets, head_dim):
    x, (cos, sin) = torch.randn(2, 5, 3, head_dim, dtype=torch.float64, requires_grad=True), tables()
    given = x.clone()
    out = rotary.apply_rotary_emb(given, cos, sin, interleaved, inplace, offsets)
    exact = rotate(x, cos, sin, torch.arange(5) + torch.as_tensor(offsets).expand(2)[:, None], interleaved)
    assert out is given if inplace else torch.equal(given, x)
    dout = torch.randn_like(x)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x, dout)) for y in (out, exact)))


def test_half_precision_is_rounded_once():
    x, cos, sin = (t.bfloat16() for t in (torch.randn(2, 12, 3, 6), *tables()))
    exact = rotate(x, cos, sin, torch.arange(12).expand(2, -1), False)
    torch.testing.assert_close(rotary.apply_rotary_emb(x, cos, sin).double(), exact, rtol=2**-8, atol=1e-6)


def test_packed_sequences():
    x, (cos, sin) = torch.randn(7, 2, 6, dtype=torch.float64), tables()
    options = {"cu_seqlens": torch.tensor([0, 2, 2, 6], dtype=torch.int32), "seqlen_offsets": torch.tensor([1, 5, 9])}
    out = rotary.apply_rotary_emb(x, cos, sin, max_seqlen=4, **options)
    torch.testing.assert_close(out[:5], rotate(x[None, :5], cos, sin, torch.tensor([[1, 2, 9, 10, 11]]), False)[0])
    assert torch.equal(out[5:], x[5:])  # one is past the tables, and one past the last sequence


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_forms(interleaved):
    x, (cos, sin), positions = torch.randn(2, 12, 3, 6, dtype=torch.float64), tables(), torch.arange(12).expand(2, -1)
    torch.testing.assert_close(
        rotary.apply_rotary_emb_torch(x, cos, sin, interleaved), rotate(x, cos, sin, positions, interleaved)
    )
    torch.testing.assert_close(
        rotary.rotate_half(x, interleaved), rotate(x, 0 * cos, 1 + 0 * sin, positions, interleaved)
    )


@pytest.mark.parametrize("scale_base", [None, 16])
@pytest.mark.parametrize("layout", ["qkv", "heads", "q and kv"])
def test_the_module(layout, scale_base):
    q, k, v = torch.randn(3, 2, 5, 2, 8)
    module = rotary.RotaryEmbedding(8, 100, scale_base=scale_base).half()
    if layout == "qkv":
        found = module(torch.stack((q, k, v), 2), seqlen_offset=3).unbind(2)
    elif layout == "heads":
        found = module(torch.cat((q, k, v), 2), seqlen_offset=torch.tensor([3, 3]), max_seqlen=8, num_heads_q=2).chunk(
            3, 2
        )
    else:
        rotated_q, kv = module(q.clone(), torch.stack((k, v), 2), 3)
        found = (rotated_q, *kv.unbind(2))

    t, fraction = torch.arange(8.0)[:, None], torch.arange(4) / 4
    angles = t * 100**-fraction
    decay = ((fraction + 0.4) / 1.4) ** ((t - 4) / scale_base) if scale_base else 1
    positions = torch.arange(3, 8).expand(2, -1)
    exact = [rotate(x, angles.cos() * s, angles.sin() * s, positions, False) for x, s in ((q, decay), (k, 1 / decay))]
    torch.testing.assert_close(found, (exact[0].float(), exact[1].float(), v))


def test_the_module_trains_after_inference():
    module, qkv = rotary.RotaryEmbedding(8), torch.randn(1, 5, 3, 2, 8, requires_grad=True)
    with torch.inference_mode():
        module(qkv.clone())
    module(qkv.clone()).square().sum().backward()
    torch.testing.assert_close(qkv.grad, 2 * qkv)


def test_short_tables_are_refused():
    with pytest.raises(ValueError, match="cos must have rows"):
        rotary.apply_rotary_emb(torch.randn(1, 5, 1, 6), *tables(), seqlen_offsets=8)


def rope(qkv, offset=0, base=10000.0):
    """What `RotaryEmbedding` should give, in float64."""
    batch, length, _, _, dim = qkv.shape
    pairs = torch.arange(0, dim, 2, dtype=torch.float64)
    angles = torch.arange(offset + length)[:, None] * base ** -(pairs / dim)
    positions = torch.arange(offset, offset + length).expand(batch, -1)
    q, k, v = qkv.double().cpu().unbind(2)
    turned = [rotate(x, angles.cos(), angles.sin(), positions, False) for x in (q, k)]
    return torch.stack((*turned, v), 2).to(qkv)


def assert_is_rope(module, length=5, offset=300, base=10000.0):
    qkv, dout = torch.randn(2, 2, length, 3, 2, 8).unbind()
    results = (module(qkv.requires_grad_().clone(), seqlen_offset=offset), rope(qkv, offset, base))
    torch.testing.assert_close(*((y, torch.autograd.grad(y, qkv, dout)) for y in results), atol=1e-4, rtol=1e-4)


def built_under(mode):
    with mode:
        return rotary.RotaryEmbedding(8)


def called_under(mode, **like):
    module = rotary.RotaryEmbedding(8)
    with mode:
        module(torch.zeros(1, 400, 3, 1, 8, **like))
    return module


def with_unfilled_buffer():
    module = built_under(torch.device("meta"))
    module.inv_freq = torch.full((4,), torch.nan)
    return module


HISTORIES = {
    "meta, then to_empty": lambda: built_under(torch.device("meta")).to_empty(device="cpu"),
    "meta, then a loader's memory": with_unfilled_buffer,
    "still on meta": lambda: built_under(torch.device("meta")),
    "through meta": lambda: rotary.RotaryEmbedding(8).to("meta").to_empty(device="cpu"),
    "to_empty": lambda: rotary.RotaryEmbedding(8).to_empty(device="cpu"),
    "through bf16": lambda: rotary.RotaryEmbedding(8).bfloat16().float(),
    "built for inference": lambda: built_under(torch.inference_mode()),
    "called for inference": lambda: called_under(torch.inference_mode()),
    "called under autocast": lambda: called_under(torch.autocast("cpu")),
    "called in bf16": lambda: called_under(torch.no_grad(), dtype=torch.bfloat16),
    "called on meta": lambda: called_under(torch.device("meta")),
    "called on fakes": lambda: called_under(FakeTensorMode(allow_non_fake_inputs=True)),
}


@pytest.mark.parametrize("history", HISTORIES.values(), ids=HISTORIES)
def test_the_modules_history_does_not_matter(history):
    module = history()
    torch.compiler.reset()
    assert_is_rope(torch.compile(module, fullgraph=True, backend="eager"))
    assert_is_rope(module)
    assert not module.state_dict()


def test_the_module_compiles_for_inference_and_then_for_training_at_any_length():
    torch.compiler.reset()
    module = built_under(torch.device("meta")).to_empty(device="cpu")
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.inference_mode():
        qkv = torch.randn(2, 400, 3, 2, 8)
        torch.testing.assert_close(compiled(qkv.clone()), rope(qkv), atol=1e-4, rtol=1e-4)
    for length in range(4, 16):  # more than torch.compile would recompile for
        assert_is_rope(compiled, length, offset=30 * length)
    assert_is_rope(module)


def test_frequencies_that_a_model_sets_are_kept():
    module = built_under(torch.device("meta")).to_empty(device="cpu")
    module.inv_freq = rotary.RotaryEmbedding(8, base=50).inv_freq
    assert_is_rope(module.half().float(), base=50.0)


@pytest.mark.gpu
def test_a_captured_call_leaves_no_unfilled_tables():
    module, qkv = rotary.RotaryEmbedding(8).cuda(), torch.randn(2, 5, 3, 2, 8, device="cuda")
    rotary.RotaryEmbedding(8).cuda()(qkv.clone())  # loads the kernels
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = module(qkv.clone())
    torch.testing.assert_close(module(qkv.clone()), rope(qkv))
    graph.replay()
    torch.testing.assert_close(captured, rope(qkv))


# Each cuts a (batch, seqlen, 3, heads, head_dim) leaf into q and k.
CUTS = {
    "views of a leaf": lambda x: (x[:, :, 0], x[:, :, 1]),
    "unbind": lambda x: (2 * x).unbind(2)[:2],
    "split": lambda x: [part.unflatten(-1, (2, 8)) for part in (2 * x).flatten(2).split(16, -1)[:2]],
}


@pytest.mark.parametrize(
    ("name", "compiler"), [*((name, None) for name in CUTS), ("views of a leaf", "inductor"), ("split", "aot_eager")]
)
def test_in_place_where_autograd_would_refuse(name, compiler):
    cut, x, (cos, sin) = CUTS[name], torch.randn(2, 5, 3, 2, 8, dtype=torch.float64), tables()

    def in_place(x):
        given = cut(x)
        return [rotary.apply_rotary_emb(part, cos, sin, inplace=True) for part in given], given

    torch.compiler.reset()
    leaves = [x.clone().requires_grad_() for _ in range(2)]
    found, given = (torch.compile(in_place, fullgraph=True, backend=compiler) if compiler else in_place)(leaves[0])
    exact = [rotate(part, cos, sin, torch.arange(5).expand(2, -1), False) for part in cut(leaves[1])]
    torch.testing.assert_close((found, given), (exact, exact))
    douts = [torch.randn_like(y) for y in exact]
    torch.testing.assert_close(*(torch.autograd.grad(y, x, douts) for y, x in zip((found, exact), leaves, strict=True)))


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
@pytest.mark.parametrize("layout", ["qkv", "q and kv"])
def test_the_module_rotates_leaves(layout, compiler):
    torch.compiler.reset()
    qkv, module = torch.randn(2, 5, 3, 2, 8, requires_grad=True), rotary.RotaryEmbedding(8)
    module = torch.compile(module, fullgraph=True, backend=compiler) if compiler else module
    parts = [qkv] if layout == "qkv" else [qkv[:, :, 0], qkv[:, :, 1:]]
    leaves = [part.detach().clone().requires_grad_() for part in parts]
    found = module(*leaves)
    found = found if layout == "qkv" else torch.cat((found[0].unsqueeze(2), found[1]), 2)
    exact, dout = (
        rope(qkv if layout == "qkv" else torch.cat((parts[0].unsqueeze(2), parts[1]), 2)),
        torch.randn_like(qkv),
    )
    torch.testing.assert_close((found, leaves[0]), (exact, exact if layout == "qkv" else exact[:, :, 0]))
    torch.testing.assert_close(torch.autograd.grad(found, leaves, dout), torch.autograd.grad(exact, parts, dout))


def test_a_rotated_view_passes_its_gradient_to_its_base():
    x, (cos, sin) = torch.randn(2, 5, 2, 3, 6, dtype=torch.float64, requires_grad=True), tables()
    kv, dout = x.clone(), torch.randn_like(x)
    rotary.apply_rotary_emb(kv[:, :, 0], cos, sin, inplace=True)
    exact = torch.stack((rotate(x[:, :, 0], cos, sin, torch.arange(5).expand(2, -1), False), x[:, :, 1]), 2)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x, dout)) for y in (kv, exact)))
