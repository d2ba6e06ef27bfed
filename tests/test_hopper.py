"""What Hopper does by itself: the optimistic loop, the choice of tiles and splits, and launches that run at once."""

import contextlib
import dataclasses
import functools
import itertools

import pytest
import torch

import flash_ck
from flash_ck.backends import kernels
from flash_ck.backends.kernels import devices
from flash_ck.backends.kernels.backend import Kernels
from tests.support import layouts
from tests.support.backends import Poisoning
from tests.support.verify import same_bits, verify

KEYS = 7 * 64  # the first tile is the last, and five are on no edge


@pytest.fixture
def hopper(use_backend):
    if not torch.cuda.is_available():
        return use_backend("sim:sm_90a")
    if not (backend := use_backend("gpu")).is_hopper:
        pytest.skip("needs Hopper")
    return backend


def attend_optimistically(**arguments):
    with kernels.record() as launched:
        results = layouts.dense(**arguments, num_splits=1)
    assert "optimistic" in launched[0].name
    return results


def with_levels(backend, levels, dtype=torch.bfloat16):
    """Each tile of keys adds its level to the scores of the even queries."""
    q, k, v = backend.qkv(1, 70, KEYS, 1, dtype=dtype)
    q[..., 0] = 0
    q[:, ::2, :, 0] = 8
    k[0, :, 0, 0] = torch.tensor(levels, device=backend.device).repeat_interleave(64)
    return q, k, v


@pytest.mark.parametrize(
    "levels",
    [
        pytest.param([3, 3, 3, 3, 3, 3, 0], id="large sums under the slack"),
        pytest.param([36, 30, 24, 18, 12, 6, 0], id="past the slack at each tile"),
        pytest.param([0, 0, 0, 200, 0, 0, 0], id="weights that overflow"),
        pytest.param([304, 0, 300, 0, 296, 0, 0], id="to a base"),
        pytest.param([0, 0, 0, 0, -296, -300, -300], id="from a base"),
    ],
)
def test_a_maximum_that_comes_unannounced(hopper, levels):
    verify(hopper, *with_levels(hopper, levels), attend_optimistically, train=())


def test_a_query_that_starts_again_leaves_its_neighbours_alone(hopper):
    q, k, v = with_levels(hopper, [0, 3, 0, 200, 0, 7, 0])
    calm = q.clone()
    calm[..., 0] = 0
    found, expected = (attend_optimistically(q=each, k=k, v=v)[0][:, 1::2] for each in (q, calm))
    assert same_bits(found, expected)


@pytest.mark.parametrize("scale", [None, -0.1])
def test_long_runs_of_shown_tiles_between_partial_ones(hopper, scale):
    """Longer than the entries that a wave looks through at once, and beside the places where it loads more."""
    q, k, v = hopper.qkv(1, 65, 200 * 64, 1)
    mask = torch.ones(200, 64, dtype=torch.bool, device=hopper.device)
    mask[[0, 31, 32, 63, 190], 1:] = False
    verify(hopper, q, k, v + 1, attend_optimistically, train=(), attn_mask=mask.flatten(), softmax_scale=scale)


@pytest.mark.parametrize(("queries", "heads_each", "rows"), [(64, 1, 64), (128, 1, 128), (384, 3, 192), (256, 1, 256)])
def test_the_tile_is_as_tall_as_fills_the_gpu(hopper, queries, heads_each, rows):
    units = torch.cuda.get_device_properties().multi_processor_count if hopper.is_gpu else 3
    with hopper.record() as launched:
        verify(hopper, *hopper.qkv(1, queries, 256, units * heads_each), train=())
    assert launched[0].tile_queries == rows


def test_a_mixed_batch_repeats_bit_for_bit_and_its_results_are_there_for_the_next_kernel(hopper):
    """Its two launches run at once, and the second draws all of its work from a counter."""
    requests, keys = (40, 4096) if hopper.is_gpu else (4, 256)
    q, k, v = hopper.qkv(requests, 200, keys, 8, 2, d=64)
    counts = [200] + [1] * (requests - 1)
    q = torch.cat([each[:count] for each, count in zip(q, counts, strict=True)])
    where = {
        "cu_seqlens_q": hopper.index([0, *torch.tensor(counts).cumsum(0).tolist()]),
        "seqused_k": hopper.index([200] + [keys] * (requests - 1)),
        "block_table": hopper.index(range(requests * keys // 16)).view(requests, -1),
    }
    options = {"max_seqlen_q": 200, "max_seqlen_k": keys, "softmax_scale": None, "causal": True, "window_size": None}
    pages = [x.view(-1, 16, 2, 64) for x in (k, v)]
    outs = [q]
    for _ in range(3):  # each call reads what the one before wrote
        outs.append(flash_ck.unified_attention(outs[-1], *pages, None, **where, **options, num_splits=1))
    for before, after in itertools.pairwise(outs):
        decodes = flash_ck.flash_attn_func(before[200:, None], k[1:], v[1:], num_splits=1)
        prefill = flash_ck.flash_attn_func(before[None, :200], k[:1, :200], v[:1, :200], causal=True, num_splits=1)
        assert same_bits(after, torch.cat([prefill[0], decodes[:, 0]]))


@pytest.mark.parametrize(("heads", "packed", "band"), [(8, 8, {"causal": True}), (6, 2, {"window_size": (70, 9)})])
@pytest.mark.parametrize("attend", [layouts.dense, layouts.varlen])
def test_grouped_heads_share_a_tile_along_a_band(hopper, attend, heads, packed, band):
    band = band | {"seqused_q": hopper.index([333, 262]), "seqused_k": hopper.index([350, 290])}
    options = {"alibi_slopes": hopper.rand(heads) / 50, "num_splits": 1, **band}
    with hopper.record() as launched:
        verify(hopper, *hopper.qkv(2, 333, 350, heads, 1), attend, train=(), **options)
    assert launched[0].packed_heads == packed and "out" in launched[0].tensor_boxes


def test_a_narrow_window_over_many_heads_takes_small_steps(hopper):
    with hopper.record() as launched:
        verify(hopper, *hopper.qkv(1, 300, 300, 8, 1), train=(), window_size=(128, 0), num_splits=1)
    assert launched[0].tile_keys == 32


@pytest.fixture
def device(hopper, monkeypatch):
    """The one that calls go to. Its `workspaces` are the sizes of those that it has made."""
    device = devices.Gpu(0) if hopper.is_gpu else devices.Simulated("sm_90a")
    device.workspaces = []

    def allocate(size):
        device.workspaces.append(size)
        return torch.full((size,), 255, dtype=torch.uint8, device=hopper.device)  # NaN

    device._allocate = allocate
    backend = functools.cache(lambda: Poisoning(Kernels(device), hopper.calls, contextlib.nullcontext))
    monkeypatch.setattr(flash_ck.backends, "select", lambda tensor: backend())
    return device


def test_splits_that_have_no_room_for_copies_of_dk_add_to_one(hopper, device):
    device.units = 132
    q, k, v = hopper.qkv(1, 1024, 2560, 2, 1, d=128)
    with hopper.record() as launched:
        verify(hopper, q, k, v + 1, seqused_k=hopper.index([140]), num_splits=1)
    assert launched[-1].problem.split_heads and 8 * k.numel() in device.workspaces


@pytest.mark.parametrize(
    ("bytes_per_clock", "rows", "op"), [(1693, 64, "fwd"), (2430, 64, "fwd"), (4000, 128, "splitkv")]
)
def test_keys_are_split_only_if_the_memory_can_keep_up(hopper, device, bytes_per_clock, rows, op):
    """For these few, an H100's cannot and nor can an H200's, and then the rows are halved instead."""
    device.units, device.bytes_per_clock = 8, bytes_per_clock * 8 / 132
    with hopper.record() as launched:
        verify(hopper, *hopper.qkv(4, 16, 2048, 8, 1, d=128), train=())
    assert (launched[-1].tile_queries * 8, launched[-1].problem.op) == (rows, op)


@pytest.mark.parametrize(
    ("attend", "queries", "keys", "heads", "d"),
    [(layouts.dense, 330, 330, 1, 128), (layouts.dense, 200, 140, 2, 64), (layouts.varlen, 330, 400, 1, 128)],
)
def test_one_round_of_causal_tiles_is_folded(hopper, device, attend, queries, keys, heads, d):
    """The late half of a tile may be partly dead or wholly, and the early half may see no key."""
    options = {"causal": True, "alibi_slopes": hopper.rand(heads) / 50}
    if attend is layouts.varlen:
        options |= {"seqused_q": hopper.index([queries - 1]), "seqused_k": hopper.index([keys - 3])}
    q, k, v = hopper.qkv(1, queries, keys, heads, 1, d)
    device.units = 5
    with hopper.record() as launched:
        verify(hopper, q, k, v + 1, attend, train=(), **options)
    assert launched[0].tensor_boxes["q"][2] * 2 == launched[0].tile_queries


@pytest.mark.parametrize("attend", [layouts.cached, layouts.paged])
def test_a_decode_leaves_stages_idle(hopper, device, attend):
    device.units, device.bytes_per_clock = 4, 1693 * 4 / 132
    q, k, v = hopper.qkv(8, 1, 400, 4, 1, d=128)
    verify(hopper, q, k, v + 1, attend, train=(), seqused_k=hopper.index([400, 1, 0, 65, 399, 128, 200, 330]))


@pytest.mark.parametrize("attend", [layouts.cached, layouts.paged])
def test_a_full_round_of_decodes_from_fp8_leaves_a_stage_idle(hopper, device, attend):
    device.units = 1
    q, k, v = hopper.qkv(8, 1, 400, 4, 1)
    k, v = (x.to(torch.float8_e4m3fn) for x in (k, v + 1))
    verify(hopper, q, k, v, attend, train=(), seqused_k=hopper.index([400, 1, 0, 65, 399, 32, 200, 33]))


@pytest.mark.parametrize("causal", [False, True])
def test_heads_go_in_narrow_sweeps_and_then_a_wide_one(hopper, device, causal):
    device.units = 4
    device.target = dataclasses.replace(device.target, l2_mib=1)
    verify(hopper, *hopper.qkv(7, 300, 300, 4, 2), causal=causal)


@pytest.mark.parametrize("shown", [1.0, 0.3], ids=["dense", "sparse"])
def test_a_masks_lists_decide_who_prepares_the_backward_pass(hopper, device, shown):
    batch, length, device.units = (64, 700, device.units) if hopper.is_gpu else (4, 400, 4)
    q, k, v = hopper.qkv(batch, length, length, 4, 4, 128)
    mask = hopper.rand(length, length) < 0.9
    mask[:, int(length * shown) :] = False
    verify(hopper, q, k, v + 1, num_splits=1, attn_mask=mask)
    assert device.workspaces[-1] < 8192  # it holds the words of their progress


@pytest.mark.parametrize(
    ("attend", "kv_heads", "d", "band"),
    [
        (layouts.dense, 4, 128, {}),
        (layouts.dense, 2, 64, {"causal": True}),
        (layouts.varlen, 4, 72, {"causal": True}),
        pytest.param(layouts.dense, 1, 128, {"window_size": (300, 0)}, marks=pytest.mark.gpu),
        pytest.param(layouts.varlen, 2, 256, {}, marks=pytest.mark.gpu),
    ],
)
def test_the_backward_kernels_run_side_by_side(hopper, device, attend, kv_heads, d, band):
    """The simulator runs them in turn. On a GPU, one that did not wait for another would find NaN."""
    batch, length, device.units = (64, 700, device.units) if hopper.is_gpu else (4, 400, 4)
    device.target = dataclasses.replace(device.target, l2_mib=1)  # so that there are many sweeps
    if attend is layouts.varlen:
        band = band | {
            "seqused_q": hopper.index([length, length // 2, 77, length - 1] * (batch // 4)),
            "seqused_k": hopper.index([length, length - 20, 0, length // 2] * (batch // 4)),
        }
    q, k, v = hopper.qkv(batch, length, length, 4, kv_heads, d)
    verify(hopper, q, k, v + 1, attend, num_splits=1, **band)
    assert device.workspaces[-1] < 8192 < device.workspaces[-2]  # the last holds the words of their progress


@pytest.mark.parametrize(("shape", "splits"), [((4, 4096, 32, 4, 128), True), ((64, 512, 32, 4, 128), False)])
@pytest.mark.gpu(gib=4)
def test_long_causal_heads_are_split_to_fit_the_l2(hopper, shape, splits):
    batch, length, *heads = shape
    leaves = [x.requires_grad_() for x in hopper.qkv(batch, length, length, *heads)]
    with hopper.record() as launched:
        flash_ck.flash_attn_func(*leaves, causal=True).sum().backward()
    assert launched[-1].problem.split_heads == splits
