"""Drawn calls against the float64 reference, with guard zones round every buffer and NaN in all dead memory.

By default a few cases run, always the same. The long mode runs `--cases` on each backend, in shards that each compile
the kernels of one family. It neither shrinks a failure nor stops at one, and ends by counting what it ran:

    pytest tests/test_properties.py --cases 2520 --cases-seed 1 --cases-seconds 300 -n 16

A failure prints its `Case`. To repeat it, give that to `check`.
"""

import contextlib
import math
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, seed, settings

import flash_ck.backends
from flash_ck.backends import kernels
from tests.support import layouts, reference, strategies
from tests.support.backends import BackendUnderTest, Poisoning, select
from tests.support.guards import Guarded, Placement
from tests.support.strategies import Family
from tests.support.tangents import verify_jvp
from tests.support.verify import TRAINABLE, verify

STARTED = time.monotonic()
SHARD_CASES = 105  # on a GPU they take about as long as their family's kernels take to compile
QUICK_FAMILIES = {  # other tests compile most of their kernels
    "training": Family(group=2),
    "cache": Family(use="cache", tiles="decode", group=3, splits=True, rotary=(16, True)),
    "pages": Family(use="pages", group=2),
    "blocks": Family(group=2, tiles="long", mask="bool", blocks=True),
}
COSTLY_FAMILIES = {
    "training": Family(group=2, dims=(512, 512)),
    "view": Family(use="pages", tiles="decode", group=8, dims=(576, 512), splits=True, latent="view", rotary=(8, True)),
    "fp32": Family(group=2, dtype="float32", dims=(40, 40)),
    "tangents": Family(group=2, tangents=("q", "k", "v")),
    "qv": Family(use="cache", tiles="short", group=4, dims=(64, 512), latent="qv", fp8="kv"),
    "indexed": Family(use="cache", tiles="decode", group=4, splits=True, indexed=True, features=("alibi", "chunks")),
}
SETTINGS = settings(database=None, deadline=None, suppress_health_check=list(HealthCheck))


def score_mod(score, b, h, q_idx, kv_idx):
    return score * 0.75 + (q_idx + 2 * kv_idx + b) % 3 * 0.5


def mask_mod(b, h, q_idx, kv_idx):
    return (q_idx + kv_idx + h) % 5 != 1


def blocks_mod(b, h, q_idx, kv_idx):
    return ((q_idx // 90 + kv_idx // 140 + b + h // 2) % 3 == 1) | ((q_idx - kv_idx).abs() < 20)


def drawn_mask(host, shape, of_blocks):
    """A block, of any size, is hidden, shown or speckled."""
    speckled = host.rand(*shape) < 0.7
    if not of_blocks:
        return speckled
    rows, columns = (torch.arange(size) // int(torch.randint(16, 260, ())) for size in shape[2:])
    kinds = torch.randint(5, (*shape[:2], len(rows), len(columns)))[:, :, rows[:, None], columns]
    return torch.where(kinds == 0, speckled, kinds > 2)


def unrotated(q, starts, capacity, options, pairs, interleaved):
    """Adds rotary tables to the options, and gives the q, and puts in the new k, that they turn into the given ones.

    Each angle is some right angles, so both ways are exact.
    """
    pairs = min(pairs, q.shape[-1] // 2)
    turns = torch.randint(4, (capacity + q.shape[1], pairs))
    cos, sin = (torch.tensor(values)[turns] for values in ([1.0, 0, -1, 0], [0.0, 1, 0, -1]))
    options |= {"rotary_cos": cos.to(q.dtype), "rotary_sin": sin.to(q.dtype), "rotary_interleaved": interleaved}
    banded = options["causal"] or any(side is not None and side >= 0 for side in options["window_size"])

    def turn_back(x, advances):
        positions = starts[:, None] + torch.arange(x.shape[1]) * advances
        return reference.rotate(x, cos, -sin, positions, interleaved).to(x.dtype)

    options["k"] = turn_back(options["k"], True)
    return turn_back(q, banded)


def from_cache(q, k, v, seqused_k, new, rotary=None, page=None, leftpad=None, spare_entries=0, **options):
    """Attends to a cache that lacks each sequence's last `new` tokens, which the call must append."""
    batch, capacity = k.shape[:2]
    pads = seqused_k.new_tensor(leftpad or [0] * batch)
    rows, slots = torch.arange(batch)[:, None], (seqused_k - new)[:, None] + torch.arange(new)
    entries = torch.randperm(batch + spare_entries)[:batch] if spare_entries else torch.arange(batch)
    options |= {"cache_leftpad": leftpad and pads, "cache_batch_idx": entries.to(pads.dtype) if spare_entries else None}

    def as_cache(*tensors):
        if page:
            torch.manual_seed(0)  # the same shuffle before and after
            *pools, options["block_table"] = layouts.paginate(*tensors, seqused_k, page, leftpad=pads)
            return pools
        index = (entries[:, None], (torch.arange(capacity) + pads[:, None]) % capacity)
        return [x.new_full((batch + spare_entries, *x.shape[1:]), math.nan).index_put(index, x) for x in tensors]

    whole = (k.float(), v.float())
    expected = as_cache(*whole)
    caches = [x.to(k.dtype) for x in as_cache(*(x.index_put((rows, slots), torch.tensor(math.nan)) for x in whole))]
    if layouts.is_view(k, v):
        caches[1] = caches[0][..., : v.shape[-1]]
    starts = seqused_k - new + pads
    if new:
        options["k"], options["v"] = (x[rows, slots].to(k.dtype) for x in whole)
    if new and rotary and q.shape[-1] > 1:
        q = unrotated(q, starts, options["block_table"].shape[1] * page if page else capacity, options, *rotary)
    for name in ("bias", "attn_mask"):
        if page and name in options and options[name].shape[-1] > 1:
            options[name] = F.pad(options[name], (0, options["block_table"].shape[1] * page - capacity))
    results = flash_ck.flash_attn_with_kvcache(q, *caches, cache_seqlens=starts, return_lse=True, **options)
    if new:
        torch.testing.assert_close([x.float() for x in caches], expected, rtol=0, atol=0, equal_nan=True)
    return results


def inputs(host, case, fp8):
    """q, k, v and the options."""
    family, (batch, queries, keys, kv_heads, d, dv) = case.family, case.shape
    heads, dtype = kv_heads * family.group, getattr(torch, family.dtype)
    tensors = dict(zip("qkv", host.qkv(batch, queries, keys, heads, kv_heads, d, dv, dtype), strict=True))
    options = case.options | {name: host.index(x, getattr(torch, case.index_dtype)) for name, x in case.used.items()}
    if case.shared_kv:
        tensors |= {name: tensors[name][:, :, :1].expand_as(tensors[name]) for name in "kv"}
    if family.latent == "view":
        tensors["v"] = tensors["k"][..., :dv].clone()
    if family.indexed:
        options["indices"] = torch.randint(-3, keys + 3, (batch, queries, case.topk)).to(
            getattr(torch, case.index_dtype)
        )
    for name in family.fp8:
        tensors[name] = (tensors[name] * 16).to(fp8)
        options[f"{name}_descale"] = (host.rand(batch, kv_heads) + 0.5) / 16
    if family.latent == "qv":
        options["qv"] = (host.randn(batch, queries, heads, dv) * (16 if "q" in family.fp8 else 1)).to(
            tensors["q"].dtype
        )
        options["v_descale"] = options.get("k_descale")
    if family.bias:
        options["bias"] = host.randn(*case.pairwise["bias"], dtype=getattr(torch, family.bias))
    if family.mask:
        options["attn_mask"] = drawn_mask(host, case.pairwise["attn_mask"], family.blocks).to(
            getattr(torch, family.mask)
        )
    if "alibi" in family.features:
        options["alibi_slopes"] = host.rand(*(batch, heads)[case.seed % 2 :]) / 8
    if "sink" in family.features:
        options["learnable_sink"] = 2 * host.randn(heads, dtype=torch.float32)
    if "mods" in family.features:
        options |= {"score_mod": score_mod, "mask_mod": blocks_mod if family.blocks else mask_mod}
    return tensors.values(), options


def check(backend, case):
    host = BackendUnderTest("torch")
    guarded = Guarded(select(torch.empty(0, device=backend.device)), backend.device, case.placements)
    torch.default_generator.manual_seed(case.seed)
    tensors, options = inputs(host, case, backend.fp8)
    attend = from_cache if case.layout in ("cached", "paged") else getattr(layouts, case.layout)
    attend = layouts.aliased(attend) if case.family.latent == "view" else attend
    passes = {"through_lse": case.through_lse} if case.family.use == "train" else {"train": ()}
    with mock.patch.object(
        flash_ck.backends, "select", lambda _: Poisoning(guarded, host.calls, contextlib.nullcontext)
    ):
        run = partial(verify_jvp, carry=case.family.tangents, train=TRAINABLE) if case.family.tangents else verify
        run(host, *tensors, partial(attend, **case.where), **passes, **options)


def cases(backend, family, most_scores):
    # Pages that TMA cannot load would take the family to the other pipeline as well.
    return strategies.cases(family, any_page=not backend.is_hopper or family.fp8 == "kv", most_scores=most_scores)


def drawn_family(backend, name):
    return strategies.family(name, fp8_products=backend.arch in (None, "gfx942", "gfx950", "sm_90a"))


def check_a_few(backend, family, count):
    @settings(SETTINGS, max_examples=count, derandomize=True)
    @given(cases(backend, family, most_scores=60_000))
    def holds(case):
        check(backend, case)

    holds()


def pytest_generate_tests(metafunc):
    if "shard" in metafunc.fixturenames:
        metafunc.parametrize("shard", range(-(-metafunc.config.getoption("cases") // SHARD_CASES) or 1))


@pytest.mark.parametrize("family", QUICK_FAMILIES)
def test_a_few_cases(backend, family):
    check_a_few(backend, QUICK_FAMILIES[family], 10)


@pytest.mark.parametrize("family", COSTLY_FAMILIES)
def test_a_few_costly_cases(backend, family):
    check_a_few(backend, COSTLY_FAMILIES[family], 3 if backend.has_kernels else 10)  # most cases need a new kernel


@pytest.mark.parametrize("name", range(8))
def test_a_few_families_on_the_torch_backend(name):
    """It compiles nothing, so it can afford them."""
    backend = BackendUnderTest("torch")
    check_a_few(backend, drawn_family(backend, name), 4)


@pytest.mark.timeout(3600)  # a shard is slow in the simulator
def test_many_cases(backend, shard, request, record_property):
    count, base, seconds = map(request.config.getoption, ("cases", "cases_seed", "cases_seconds"))
    if not count:
        pytest.skip("the long mode needs --cases")
    count, name = min(count - shard * SHARD_CASES, SHARD_CASES), f"{base} {backend.name} {shard}"
    family, ran, failures = drawn_family(backend, name), set(), []

    @seed(name)
    @settings(SETTINGS, max_examples=20 * count, phases=[Phase.generate])
    @given(cases(backend, family, most_scores=120_000))
    def holds(case):
        if len(ran) == count or time.monotonic() - STARTED > seconds:
            raise Enough
        if case.shape not in ran:  # most of what Hypothesis draws is a slight change to the case before
            ran.add(case.shape)
            try:
                check(backend, case)
            except Exception as error:
                failures.append(f"{type(error).__name__}: {error}\n{case}")

    try:
        with contextlib.suppress(Enough):
            holds()
    finally:
        record_property("cases", (len(ran), len(failures), count))
    if failures:
        pytest.fail("\n\n".join([f"{len(failures)} of {len(ran)} cases failed", *failures[:3]]), pytrace=False)
    if not ran:
        pytest.skip("out of time")


class Enough(BaseException):
    """Hypothesis would take an Exception for a failure."""


class Vandal:
    """A backend that writes one element outside what it may."""

    def __init__(self, victim):
        self.victim = victim

    def forward(self, call, out, lse, random_bytes):
        tensor, index = {
            "an input": (call.k, 0),
            "a gap": (out, out.shape[-1]),
            "before an output": (lse, -1),
            "after an output": (lse, lse.numel()),
            "after a workspace": (lse.new_empty(5), 5),
        }[self.victim]
        tensor.as_strided((), (), tensor.storage_offset() + index).fill_(77)


def test_the_guards_notice_one_workspace_overrunning_into_the_next(backend, monkeypatch):
    if not backend.has_kernels:
        pytest.skip("the torch backend has no workspaces")
    device, sizes = select(torch.empty(0, device=backend.device)).device, []

    def allocate(size):
        sizes.append(size)
        return torch.empty(size - 16 * (len(sizes) == 1), dtype=torch.uint8, device=backend.device)

    monkeypatch.setattr(device, "_allocate", allocate)
    guarded = Guarded(kernels.Kernels(device), backend.device, {})
    monkeypatch.setattr(flash_ck.backends, "select", lambda _: guarded)
    q = torch.randn(1, 260, 1, 64, dtype=torch.bfloat16, requires_grad=True)  # too long for one launch
    with pytest.raises(AssertionError, match="overrun"):
        flash_ck.flash_attn_func(q, q, q).sum().backward()
    assert len(sizes) >= 2  # the statistics and the sums of dq, at least


@pytest.mark.parametrize("victim", ["an input", "a gap", "before an output", "after an output", "after a workspace"])
def test_the_guards_notice_a_write_to(victim, monkeypatch):
    monkeypatch.setattr(
        flash_ck.backends, "select", lambda _: Guarded(Vandal(victim), "cpu", {"out": Placement(gap=8)})
    )
    with pytest.raises(AssertionError, match=r"stray write|overrun"):
        flash_ck.flash_attn_func(*torch.randn(3, 1, 4, 2, 8), return_lse=True)
