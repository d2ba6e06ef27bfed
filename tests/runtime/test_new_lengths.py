"""A new length meets neither Python's checks, nor the catalogue, nor a compiler."""

import contextlib
import itertools
import random
from dataclasses import replace

import pytest
import torch

import flash_ck
from flash_ck import call as calls
from flash_ck import cli, rtc
from flash_ck.backends import kernels
from flash_ck.backends.kernels.catalogue import Catalogue
from flash_ck.interface import dispatch
from flash_ck.ops import bounds
from flash_ck.rtc import tuning, variants
from flash_ck.rtc.toolchain import background, compilers
from tests.support import layouts
from tests.toolchains import require_compiler

HEADS, KV_HEADS, DIM = 4, 1, 16


def zeros(*shape, grad=False):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=grad)


def qkv(queries, keys, grad=False):
    """Each of the two is a shape's leading axes."""
    return zeros(*queries, HEADS, DIM, grad=grad), *(zeros(*keys, KV_HEADS, DIM, grad=grad) for _ in "kv")


def length(draw, longest=5000):
    return int(longest ** draw.random())


def dense(draw, train=False, **options):
    batch = length(draw, 40)
    out = flash_ck.flash_attn_func(*qkv((batch, length(draw)), (batch, length(draw)), train), causal=True, **options)
    if train:
        out.backward(out.detach())


def masked(draw, **options):
    batch, keys = length(draw, 40), length(draw)
    mask = torch.ones(batch, 1, 1, keys, dtype=torch.bool)
    flash_ck.flash_attn_func(*qkv((batch, length(draw)), (batch, keys)), attn_mask=mask, **options)


def varlen(draw, train=False, **options):
    lengths = torch.tensor([length(draw, 2000) for _ in range(length(draw, 20))], dtype=torch.int32)
    offsets, tokens, longest = layouts.cumulative(lengths), (int(lengths.sum()),), int(lengths.max())
    out = flash_ck.flash_attn_varlen_func(*qkv(tokens, tokens, train), offsets, offsets, longest, longest, **options)
    if train:
        out.backward(out.detach())


def paged(draw, **options):
    queries = torch.tensor([length(draw, 500) for _ in range(length(draw, 20))], dtype=torch.int32)
    pages = length(draw, 300)
    table, keys = queries.new_zeros(len(queries), pages), torch.full_like(queries, 16 * pages)
    lengths = (layouts.cumulative(queries), layouts.cumulative(keys), int(queries.max()), 16 * pages)
    tensors = qkv((int(queries.sum()),), (2, 16))
    flash_ck.flash_attn_varlen_func(*tensors, *lengths, causal=True, block_table=table, **options)


def draw_calls(kinds, count):
    draw = random.Random(0)
    for _ in range(count):
        kind, options = draw.choice(kinds)
        kind(draw, num_splits=draw.choice((0, 0, 1, 2, 7)), **options)


def test_a_growing_cache_is_checked_and_planned_once_for_each_class(idle_gpu, monkeypatch):
    idle_gpu()
    q, k, v = qkv((3, 1), (3, 1024))
    for keys in (513, 1024):
        flash_ck.flash_attn_func(q, k[:, :keys], v[:, :keys], causal=True)
    for owner, name in ((calls, "_check_shapes"), (Catalogue, "choose"), (Catalogue, "load")):
        monkeypatch.delattr(owner, name)
    with kernels.record() as launched:
        for keys in range(514, 1024):
            flash_ck.flash_attn_func(q, k[:, :keys], v[:, :keys], causal=True)
    assert len(launched) == 510


def drawn_request(draw):
    """A sound one whose few sizes often coincide, with any of them then liable to be another."""
    sizes = {name: draw.choice((0, 1, 2, 3, 3, 5, 5)) for name in ("batch", "queries", "keys", "pages")}
    sizes |= {"heads": 2, "kv_heads": 2, "dim": 3}
    sizes["offsets"] = sizes["batch"] + 1

    def size(name):
        return sizes[name] if draw.random() > 0.03 else draw.randrange(6)

    def tensor(*axes, dtype=torch.float32):
        return torch.empty([size(axis) for axis in axes], dtype=dtype)

    is_varlen, extra = draw.random() < 0.5, draw.choice(("", "bias", "alibi_slopes", "seqused_k", "block_table"))
    batch = () if is_varlen else ("batch",)
    kv = ("pages", "keys") if extra == "block_table" else (*batch, "keys")
    fields = {"alibi_slopes": None}
    if is_varlen:
        fields |= {name: tensor("offsets", dtype=torch.int32) for name in ("cu_seqlens_q", "cu_seqlens_k")}
        fields |= {"max_seqlen_q": size("queries"), "max_seqlen_k": size("keys")}
    if extra == "bias":
        fields[extra] = tensor(*batch, "heads", "queries", "keys")
    elif extra == "alibi_slopes":
        fields[extra] = tensor("batch", "heads")
    elif extra:
        fields[extra] = tensor("batch", *["pages"] * (extra == "block_table"), dtype=torch.int32)
    tensors = (tensor(*batch, "queries", "heads", "dim"), *(tensor(*kv, "kv_heads", "dim") for _ in "kv"))
    return calls.Request("varlen" if is_varlen else "dense", *tensors, None, False, (-1, -1), None, **fields)


def test_a_remembered_verdict_is_what_the_checks_would_say():
    draw, recalled = random.Random(0), 0
    for _ in range(6000):
        request = drawn_request(draw)
        if (remembered := dispatch._VERDICTS.recall(request, None)) is None:
            with contextlib.suppress(ValueError):
                dispatch.checked(request)
            continue
        bounds.check_sizes(expected := calls.check(request))
        assert all(a is b if torch.is_tensor(b) else a == b for a, b in zip(remembered, expected, strict=True))
        recalled += 1
    assert recalled > 2000


@pytest.mark.parametrize("target", ["sm_90a", "sm_86", "gfx942", "gfx1100"])
@pytest.mark.parametrize(
    "kind",
    [(dense, {"train": True}), (varlen, {"train": True}), (masked, {}), (paged, {})],
    ids=lambda k: k[0].__name__,
)
def test_one_call_foresees_every_kernel_of_its_kind(idle_gpu, monkeypatch, target, kind):
    device, wishes = idle_gpu(target), []
    monkeypatch.setattr(background, "wish_for", lambda arch, kernels: wishes.append(kernels))
    draw_calls([kind], 1)
    foreseen = {kernel for wish in wishes for kernel in wish()}
    draw_calls([kind], 100)
    assert set(device.kernels) <= foreseen


@pytest.mark.parametrize("first_keys", [1, 8192])
def test_the_tiles_that_the_keys_choose_are_foreseen(first_keys):
    def kernel(problem):
        return replace(problem._ranked("sm_90a")[0], problem=problem).source()

    first = rtc.Problem(op="fwd", dtype="bfloat16", head_dim=128, seqlen_k=first_keys)
    foreseen = {kernel(problem) for problem in variants.at_any_length(first, 1)}
    forms = itertools.product([128, 2048, 8192], [512, 2048, 8192], [0, 64, 128])
    assert {kernel(replace(first, seqlen_q=q, seqlen_k=k, _most_rows=rows)) for q, k, rows in forms} <= foreseen


def test_a_compiled_cache_serves_any_length_with_no_compiler(idle_gpu, cache_folder, monkeypatch):
    require_compiler("sm_90a")
    options = ["--target", "sm_90a", "--head-dim", str(DIM), "--group", str(HEADS // KV_HEADS)]
    assert cli.main(["compile", *options, "--features", "none"]) == 0

    def no_compiler(arch):
        raise rtc.CompilerNotFound("none")

    monkeypatch.setattr(compilers, "compiler_for", no_compiler)
    device = idle_gpu(compiles=True)
    draw_calls([(dense, {"train": True}), (varlen, {"train": True, "causal": False})], 150)
    assert len(device.kernels) >= 8
    with pytest.raises(rtc.CompilerNotFound):
        dense(random.Random(0), softcap=5.0)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_compile_lists_every_kernel_that_its_features_can_need(idle_gpu, monkeypatch, target):
    listed, built = set(), rtc.Binary(b"", registers=1, shared_bytes=1, scratch_bytes=0, log="")
    monkeypatch.setattr(rtc.Kernel, "compile", lambda kernel, target: listed.add(kernel) or built)
    options = ["--target", target, "--head-dim", str(DIM), "--group", str(HEADS // KV_HEADS)]
    assert cli.main(["compile", *options, "--features", "none", "mask_dtype=bool", "page_size=16"]) == 0
    device = idle_gpu(target)
    draw_calls([(dense, {"train": True}), (varlen, {"train": True}), (masked, {}), (paged, {})], 400)
    assert set(device.kernels) <= listed


def test_an_unsplit_call_ignores_tuning_results(idle_gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("FLASH_CK_TUNING_FILE", str(tmp_path / "tuning.json"))
    device, tensors = idle_gpu("gfx942"), qkv((1, 100), (1, 100))

    def served(num_splits):
        with kernels.record() as launched:
            flash_ck.flash_attn_func(*tensors, num_splits=num_splits)
        return launched[0]

    default = served(0)
    winner = default.problem.solutions("gfx942")[-1]
    tuning.store(device.name, default.problem, {winner.name: 1.0})
    assert (served(0).name, served(1).name) == (winner.name, default.name) and winner.name != default.name
